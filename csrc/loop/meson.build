c_sources += files(
  'domain.c',
  'loop.c',
  'spin.c',
  'task.c',
  'timer.c',
  'worker.c',
)
