// The whole runtime as one translation unit, which takes half the time of compiling its files apart.
#include "capture.cpp"
#include "context.cpp"
#include "device.cpp"
#include "fallback.cpp"
#include "interface.cpp"
#include "layout.cpp"
#include "pipeline.cpp"
#include "replay.cpp"
