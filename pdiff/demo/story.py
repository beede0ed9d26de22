"""What happens in the demo's test video."""

from pdiff.demo.scene import WALKING, Actor, walkers

SECONDS = 60
INCIDENTS = {
    "a runner": Actor(6, x=-4, y=92, speed=3.2 * WALKING, leaves=11),
    "a walker going the wrong way": Actor(17, x=259, y=80, speed=-WALKING, leaves=23),
    "a red cart at walking pace": Actor(
        29, x=-8, y=96, size=(22, 16), colour=(205, 45, 40), is_person=False, leaves=35
    ),
    "a crate that stops on the lawn": Actor(
        43, x=-6, y=130, size=(14, 12), colour=(235, 190, 40), is_person=False, stops=46, leaves=53
    ),
}


def actors() -> list[Actor]:
    return [*walkers(SECONDS, seed=100), *INCIDENTS.values()]
