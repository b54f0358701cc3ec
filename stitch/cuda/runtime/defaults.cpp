// Tables that an older build's model.cpp lacks. Apart from unity.cpp, where their values could be inlined.
#include <runtime/model.h>

namespace stitch::model {

[[gnu::weak]] extern const Table<Wait> kWaits = {};

}  // namespace stitch::model
