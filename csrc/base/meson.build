c_sources += files(
  'address.c',
  'beacon.c',
  'codec.c',
  'error.c',
  'histogram.c',
  'interfaces.c',
  'json.c',
  'log.c',
  'map.c',
  'process.c',
  'settings.c',
  'text.c',
)
