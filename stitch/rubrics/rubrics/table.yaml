# The default, but a strategy's time comes from its task's table even on a GPU.
from_table: true
