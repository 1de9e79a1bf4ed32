c_sources += files(
  'connect_info.c',
  'disconnects.c',
  'liveness.c',
  'report.c',
  'session.c',
  'stall.c',
)
