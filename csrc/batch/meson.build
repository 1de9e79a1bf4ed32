c_sources += files(
  'batch.c',
  'coverage.c',
  'listing.c',
  'region.c',
  'resolve.c',
  'slicing.c',
)
