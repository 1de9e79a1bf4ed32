c_sources += files(
  'accept.c',
  'arrival.c',
  'arrival_report.c',
  'ended.c',
  'listener.c',
  'messages.c',
  'regions.c',
  'revocation.c',
  'serve.c',
  'target.c',
)
