"""Works the explorer without a screen."""

from matplotlib.backend_bases import MouseButton, MouseEvent, TimerBase


class HandTimer(TimerBase):
    """With this as the canvas's timer the explorer reads in the background, and draws at each `tick`."""

    latest = None

    def _timer_start(self):
        HandTimer.latest = self

    @classmethod
    def tick(cls):
        for function, arguments, keywords in cls.latest.callbacks:
            function(*arguments, **keywords)


def axes(explorer, label):
    return next(ax for ax in explorer.figure.axes if ax.get_label() == label)


def send(explorer, name, label, point):
    ax, canvas = axes(explorer, label), explorer.figure.canvas
    ax.apply_aspect()
    place = ax.transData if label == "map" else ax.get_xaxis_transform()
    button = None if name == "hover" else MouseButton.LEFT
    name = {"press": "button_press", "release": "button_release"}.get(name, "motion_notify") + "_event"
    canvas.callbacks.process(name, MouseEvent(name, canvas, *place.transform(point), button))


def drag(explorer, label, start, stop):
    """Between two points (x, y) of the axes with this label. Off the map, y is a share of the height."""
    for name, point in (("press", start), ("move", stop), ("release", stop)):
        send(explorer, name, label, point)


def click(explorer, label, point=(0.5, 0.5)):
    for name in ("press", "release"):
        send(explorer, name, label, point)


def text(explorer):
    """The captions and messages on show."""
    figure = explorer.figure
    texts = [*figure.texts, *figure.artists, *(each for ax in figure.axes for each in ax.texts)]
    return "\n".join(each.get_text() for each in texts)
