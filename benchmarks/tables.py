"""Printing results as Markdown."""


def markdown(header, rows):
    """Each row is printed as soon as it is made."""
    print("| " + " | ".join(map(str, header)) + " |\n" + "| --- " * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def figure(value, digits=3):
    """So many significant digits, and never an exponent."""
    decimals = digits - 1 - int(f"{value:.{digits - 1}e}".partition("e")[2])
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def compared(ours, theirs):
    """How our seconds compare with another's, as a factor that is never below 1."""
    factor = figure(max(theirs / ours, ours / theirs), 2)
    return "as fast" if factor == "1.0" else f"{factor} times {'faster' if ours < theirs else 'slower'}"


def side_by_side(title, times, more=None, goal=None):
    """The first job is ours, and each other is compared with it. `more` has further columns, with cells by job."""
    (first, own), more = next(iter(times.items())), more or {}
    print(f"{title}." + (f" The goal is {goal}." if goal else "") + "\n")
    markdown(
        ["Job", "Seconds", f"Beside it, {first} is", *more],
        (
            [name, figure(seconds), "" if name == first else compared(own, seconds), *(c[name] for c in more.values())]
            for name, seconds in times.items()
        ),
    )


def estimates(answers):
    """The further columns of `side_by_side`, for jobs that each give an estimate and its standard error."""
    labels = "Estimate", "Standard error"
    return {label: {name: f"{pair[k]:.4f}" for name, pair in answers.items()} for k, label in enumerate(labels)}
