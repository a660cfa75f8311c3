"""Image references in a search state. They identify an image by content key first, and by path second."""

import base64
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from cbirfw.core.boxes import FULL_BOX, Box, validate_box
from cbirfw.index.storage.listing import Listing

IRRELEVANT = -1.0
"""The grade of an irrelevant mark."""
FINGERPRINT_BITS = 512

ValidatedBox = Annotated[Box, AfterValidator(validate_box)]
EncodedImage = Annotated[
    bytes,
    BeforeValidator(lambda value: base64.b64decode(value) if isinstance(value, str) else value),
    PlainSerializer(lambda value: base64.b64encode(value).decode(), return_type=str),
]
"""The bytes of an image file that cbirfw has encoded, with no metadata. In JSON it is base64."""


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy with the field values in `changes`, without validation.

        :meta private:
        """
        return self.model_copy(update=changes)


class ImageId(FrozenModel):
    """A reference to an indexed image, as it was listed when the search last resolved it.

    >>> [image.path for image in search.state.seen]
    """

    path: str
    """The path relative to the image directory, with forward slashes."""
    page: int = Field(default=1, ge=1)
    """The page number within the file."""
    key: str = Field(default="", pattern="^([0-7][0-9a-f]{15})?$")
    """The hexadecimal content key. It finds a renamed file, and detects another image at the same path."""

    @classmethod
    def from_row(cls, listing: Listing, row: int, **fields: Any) -> Self:
        """Return a reference to `row` of `listing`, with a subclass's other `fields`.

        :meta private:
        """
        page, key = int(listing.page_numbers[row]), format_key(listing.keys[row])
        return cls(path=listing.get_path(row), page=page, key=key, **fields)

    def has_key(self, key: int) -> bool:
        """Return whether `key` is this image's. An empty key, as in a hand-written file, matches any.

        :meta private:
        """
        return self.key in ("", format_key(key))

    @property
    def identity(self) -> tuple[str, int, str]:
        """(path, page, key), which is equal for all references to one image."""
        return self.path, self.page, self.key


class ReturnedHit(ImageId):
    """A result as a page returned it. The fields are those of `Hit`, and the content key."""

    distance: float
    box: Box = FULL_BOX
    verified: bool | None = None


class ResultPage(FrozenModel):
    """Results that were returned together. Entries of equal `index` and `method` form one page."""

    index: int = Field(ge=0)
    method: str
    """The method that ranked them. The app pages through a second method in the same state."""
    listing: str
    """The checksum of the index's content keys at that time."""
    hits: tuple[ReturnedHit, ...]


class ExampleImage(ImageId):
    """An image that is a training example: a query image or a mark."""

    box: ValidatedBox | None = None
    """The (x0, y0, x1, y1) part of the image that is the example, in fractions of the image."""
    pixels: EncodedImage | None = Field(default=None, repr=False)
    """An embedded copy of the image, which is used if its file is unavailable."""
    outside: bool = False
    """True if the image is not from the collection, so that `path` is only a display name."""


class QueryImage(ExampleImage):
    """An image of the query. If its `box` is None, the box, region or mask of the state applies.

    >>> index.search("photos/bus/bus-01.jpg").state.images[0].path
    'bus/bus-01.jpg'
    """


class Mark(ExampleImage):
    """A relevance judgement. Its `box` is the user's or, if there are several placements, the matched one.

    >>> [mark.path for mark in search.state.marks if mark.relevant]
    """

    grade: float
    """Above 0 for a relevant image; -1 for an irrelevant one."""
    drawn: bool = False
    """True if the user gave `box`. It is then encoded from the pixels, not snapped to a stored region."""

    @property
    def relevant(self) -> bool:
        """Whether `grade` is positive."""
        return self.grade > 0


class Fingerprint(FrozenModel):
    """The perceptual hash of the marked image with the content key `key`."""

    key: str
    value: str = Field(pattern=f"^[0-9a-f]{{1,{FINGERPRINT_BITS // 4}}}$")
    pixel_count: int


def format_key(key: int) -> str:
    return f"{key:016x}"
