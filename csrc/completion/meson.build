c_sources += files(
  'handle.c',
  'notification.c',
  'outcomes.c',
)
