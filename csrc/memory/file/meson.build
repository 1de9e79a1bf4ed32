c_sources += files('disk.c', 'file.c', 'io.c', 'job.c', 'uring.c')
