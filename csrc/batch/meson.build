c_sources += files(
  'batch.c',
  'region.c',
  'resolve.c',
  'slicing.c',
)
