c_sources += files('detour.c', 'disk.c', 'file.c', 'inode.c', 'io.c', 'job.c', 'uring.c')
