"""A tab without a browser: it reads the frames of a real session, and presses controls by their labels."""

import json
from io import BytesIO
from typing import NamedTuple

from cbirfw import Hit
from cbirfw.app import drawing
from cbirfw.app.access import Access
from cbirfw.app.actions import Envelope, Message, do
from cbirfw.app.collection import all_jobs
from cbirfw.app.doing import asking, looking
from cbirfw.app.session import Session
from cbirfw.app.settings import Settings


class Node(NamedTuple):
    tag: str
    attributes: dict
    children: list

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else Node(*child).text for child in self.children)

    def walk(self):
        yield self
        for child in self.children:
            if not isinstance(child, str):
                yield from Node(*child).walk()

    def all(self, kind):
        return [node for node in self.walk() if kind in (node.tag, *node.attributes.get("class", "").split())]

    def controls(self, label):
        acting = (node for node in self.walk() if "data-action" in node.attributes)
        return [node for node in acting if label in (node.attributes.get("aria-label"), node.text)]


class Page:
    def __init__(self, *folders, token="", is_owner=True, is_shared=False):
        self.access = Access(Settings(folders, is_shared=is_shared), is_owner)
        self.session, self.number = Session(self.access, token), None
        self.post()

    @property
    def desk(self):
        return self.session.desk

    @property
    def hits(self):
        return looking.on_show(self.desk)

    def reloaded(self):
        settings = self.access.settings
        return Page(*settings.folders, token=self.session.token, is_owner=self.access.is_owner)

    def message(self, action, *values, from_field=False):
        """Made in the frame on show, and not yet sent."""
        self.number = max(self.number or 0, self.frame["handled"]) + 1
        made_in = self.frame["names"]
        return Message(
            number=self.number, action=action, values=values, made_in=made_in, from_field=from_field
        )

    def press(self, label, *values, within=None):
        """The message that a control would send."""
        control = (within or self.root).controls(label)[0]
        assert "disabled" not in control.attributes
        return self.message(control.attributes["data-action"], *values, from_field=control.tag != "button")

    def post(self, *messages):
        """Returns the reason, if a field's value is refused."""
        envelope = Envelope(thread=self.session.tab.thread, messages=messages)
        self.session.receive(envelope, self.access)
        self.frame = json.loads(json.dumps(drawing.frame(self.session, envelope)))
        self.session.keep()
        self.root = Node("body", {}, list(self.frame["panes"].values()))
        return next(iter(self.frame["refusals"].values()), None)

    def use(self, label, *values, within=None):
        return self.post(self.press(label, *values, within=within))

    def do(self, function, *arguments):
        self.post(self.message(do(function, *arguments)))

    def search(self, path):
        self.do(asking.search_by, Hit(path))
        return self

    def tile(self, number):
        return self.root.all("tile")[number]

    def mark(self, number, relevant=True):
        self.use("Relevant" if relevant else "Not relevant", within=self.tile(number))

    def drawing(self, box, number=0):
        return self.message(self.root.all("drawable")[number].attributes["data-draws"], box)

    def upload(self, label, data, name="file"):
        self.session.inbox.data = data
        return self.use(label, name)

    def download(self, label):
        self.use(label)
        self.desk.downloads.pop().write(file := BytesIO())
        return file.getvalue()

    def value(self, label):
        return self.root.controls(label)[0].attributes["data-value"]

    def options(self, label):
        return {node.text: node.attributes["value"] for node in self.root.controls(label)[0].all("option")}

    def says(self, kind="body"):
        return " ".join(node.text for node in self.root.all(kind))

    def after_jobs(self):
        for job in all_jobs():
            job.thread.join()
        self.post()
        return self
