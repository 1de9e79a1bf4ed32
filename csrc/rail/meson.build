c_sources += files(
  'payload.c',
  'rail.c',
  'receive.c',
  'send.c',
)
