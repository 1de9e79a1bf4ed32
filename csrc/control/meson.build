c_sources += files(
  'channel.c',
  'descriptors.c',
  'foreign.c',
  'handshake.c',
  'peer_clock.c',
  'request_id.c',
  'secret.c',
  'wire.c',
)
