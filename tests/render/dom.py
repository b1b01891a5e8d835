"""A minimal DOM, for assertions on HTML without a browser."""

from html.parser import HTMLParser
from typing import NamedTuple

from vecheck.render.html import render_html

_VOID_TAGS = {"meta", "input", "wbr"}


class Element(NamedTuple):
    tag: str
    attributes: dict
    children: list

    def iter_descendants(self):
        for child in self.children:
            if isinstance(child, Element):
                yield child
                yield from child.iter_descendants()

    def find_all(self, tag=None, css_class=None):
        return [
            element
            for element in self.iter_descendants()
            if tag in (None, element.tag) and css_class in (None, *element.attributes.get("class", "").split())
        ]

    def get_figure(self, title):
        [match] = [figure for figure in self.find_all("figure") if figure.find_all("b")[0].text == title]
        return match

    @property
    def text(self):
        if self.tag in ("style", "script"):
            return ""
        return " ".join(" ".join(child if isinstance(child, str) else child.text for child in self.children).split())

    @property
    def figure_titles(self):
        return [figure.find_all("b")[0].text for figure in self.find_all("figure")]

    @property
    def svg_texts(self):
        return [element.text for element in self.find_all("text")]


class _TreeBuilder(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open_elements = [Element("", {}, [])]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, dict(attributes), [])
        self.open_elements[-1].children.append(element)
        if tag not in _VOID_TAGS:
            self.open_elements.append(element)

    def handle_endtag(self, tag):
        assert self.open_elements.pop().tag == tag

    def handle_data(self, data):
        self.open_elements[-1].children.append(data)


def parse_html(html):
    builder = _TreeBuilder()
    builder.feed(html)
    [root] = builder.open_elements
    return root


def render_dom(result):
    return parse_html(render_html(result))
