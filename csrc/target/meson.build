c_sources += files(
  'accept.c',
  'arrival.c',
  'ended.c',
  'listener.c',
  'messages.c',
  'regions.c',
  'revocation.c',
  'serve.c',
  'target.c',
)
