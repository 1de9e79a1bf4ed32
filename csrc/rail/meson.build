c_sources += files(
  'payload.c',
  'probe.c',
  'rail.c',
  'receive.c',
  'send.c',
)
