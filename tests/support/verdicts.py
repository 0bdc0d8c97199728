from vla_runtime import InputError, inspect_policy


def verdict(folder, **options):
    """What `vla inspect` says is wrong."""
    try:
        return " ".join(inspect_policy(str(folder), **options)["problems"])
    except InputError as error:
        return str(error)
