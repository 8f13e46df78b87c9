"""Handler functions that a worker process can import."""

import os
import subprocess
import time

import anyio

from headrace import Message, Reject, current_handler, in_processes

meeting = set()


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def describe(number: int, message: Message):
    time.sleep(0.005)
    return [number, os.getpid(), current_handler().name, message.metadata]


async def meet(number: int):
    meeting.add(number)
    while len(meeting) < 5:
        await anyio.sleep(0.001)


async def misbehave(how: str, message: Message):
    if message.attempt > 1:
        return repr(message.last_error)
    match how:
        case "reject":
            raise Reject("no")
        case "unpicklable":
            raise Unpicklable(1, 2)
        case "die":
            os._exit(3)
        case "nack":
            message.nack(0)
        case "block":
            time.sleep(600)
        case "hang":
            await anyio.sleep_forever()
    return "first time"


async def crash_on_zero(number: int):
    await anyio.sleep(0.05 if number == 0 else 0.1)
    if number == 0:
        os._exit(3)
    return number


def terminate_a_child(message):
    with subprocess.Popen(["sleep", "60"]) as child:
        child.terminate()
    return child.returncode


@in_processes
async def decorated(number: int):
    return -number


def put_off(number: int):
    return Message(delay=60)
