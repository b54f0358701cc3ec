import fcntl


def can_take(path, how):
    with path.open("a") as other:
        try:
            fcntl.flock(other, how | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
