c_sources += files(
  'batch.c',
  'coverage.c',
  'listing.c',
  'picking.c',
  'prepared.c',
  'region.c',
  'resolve.c',
  'slicing.c',
)
