c_sources += files(
  'context.c',
  'nics.c',
  'refusals.c',
)
