"""demo.sh's users: short chats, and a few long prompts.

Prints the id of the response that froze longest. What the users saw goes to standard error.
"""

import random
import sys
import time

import psutil
from demo_client import OPENER, Client, latency, user


def wait_until_healthy(url: str, pid: int) -> None:
    while True:
        try:
            OPENER.open(f"{url}/health").close()
            return
        except OSError:
            if not psutil.pid_exists(pid):
                sys.exit("The server ended before it was ready.")
            time.sleep(1)


def main(url: str, model: str, pid: str) -> None:
    wait_until_healthy(url, int(pid))
    print("Sending 24 short chats, and four prompts of 700 tokens among them", file=sys.stderr)
    draw = random.Random(0)
    chats = [user(n, 1, 12, draw.randint(20, 60), draw.uniform(0, 36)) for n in range(24)]
    long_prompts = [user(("long", n), 1, 700, 2, pause_s=5 + 9 * n) for n in range(4)]
    replies = Client(url, model).run([*chats, *long_prompts])
    for name, figures in latency(replies).items():
        shown = ", ".join(f"{key.removesuffix('_ms')} {ms:,.0f} ms" for key, ms in figures.items())
        print(f"The client's {name.replace('_', '-')} time: {shown}", file=sys.stderr)
    # The probe saves its last rows within a second or so.
    time.sleep(2)
    print(max(replies, key=lambda reply: max(reply.gaps_ms, default=0)).id)


if __name__ == "__main__":
    main(*sys.argv[1:])
