c_sources += files(
  'ledger.c',
  'lender.c',
  'note.c',
  'pipe.c',
  'receive.c',
  'send.c',
  'transport.c',
  '../staging.c',
)
