"""Sets a server's wall clock while it runs, and leaves the machine's alone."""

import struct
import subprocess

_SOURCE = r"""
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

extern "C" int clock_gettime(clockid_t clock, struct timespec *now) {
  static auto real = (int (*)(clockid_t, struct timespec *))dlsym(RTLD_NEXT, "clock_gettime");
  static auto ahead = (volatile long *)mmap(
      0, 8, PROT_READ, MAP_SHARED, open(getenv("CLOCK_AHEAD_FILE"), O_RDONLY | O_CLOEXEC), 0);
  int result = real(clock, now);
  if (clock == CLOCK_REALTIME) now->tv_sec += *ahead;
  return result;
}
"""


class WallClock:
    """Start the server with `variables`."""

    def __init__(self, folder):
        library, self._file = folder / "clock.so", folder / "clock-ahead"
        command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library, "-ldl"]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        self._file.write_bytes(bytes(8))
        self.variables = {"LD_PRELOAD": library, "CLOCK_AHEAD_FILE": self._file}

    def set_ahead(self, seconds):
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", seconds))
