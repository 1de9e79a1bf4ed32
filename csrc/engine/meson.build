c_sources += files(
  'address.c',
  'engine.c',
  'registry.c',
  'report.c',
)
