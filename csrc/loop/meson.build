c_sources += files(
  'domain.c',
  'loop.c',
  'task.c',
  'timer.c',
  'worker.c',
)
