"""Puts pictures' tokens in the places that a prompt keeps for them.

A prompt is tokenized with the image token once for each tile, and `expand` then repeats those.
"""

from msgspec.structs import replace

from ferrule.engine.input.image_source import LoadedImage
from ferrule.engine.input.tokens import need_tokenizer
from ferrule.images.processors import ImageProcessor
from ferrule.protocol.request import PromptImage
from ferrule.text.control import ControlTokens, new_marker
from ferrule.text.image_parts import ChatImages, ImageText
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest


class Placeholders:
    def __init__(
        self,
        processor: ImageProcessor,
        tokenizer: Tokenizer | None,
        images: list[LoadedImage],
        field: str,
    ) -> None:
        """For the pictures of one prompt, which the body calls `field`."""
        self._processor, self._tokenizer = processor, tokenizer
        self._images, self._field = images, field

    def for_chat(self, control: ControlTokens) -> ChatImages:
        marker = new_marker()
        texts = [
            ImageText(control.split(self._text(image), marker), image.tokens - len(image.tiles))
            for image in self._images
        ]
        return ChatImages(marker, self._spell(self._processor.placeholder_id), texts)

    def in_text(self, text: str) -> str:
        """A client may send one placeholder for each picture, or all of their tokens."""
        if self._is_expanded(text.count(self._spell(self._processor.token_id))):
            return text
        first, *rest = text.split(self._spell(self._processor.placeholder_id))
        self._check_count(len(rest))
        pairs = zip(self._images, rest, strict=True)
        return first + "".join(self._text(image) + following for image, following in pairs)

    def in_ids(self, ids: list[int]) -> list[int]:
        """As `in_text`."""
        placeholder = self._processor.placeholder_id
        if self._is_expanded(ids.count(self._processor.token_id)):
            return ids
        self._check_count(ids.count(placeholder))
        texts, filled = map(self._ids, self._images), []
        for token_id in ids:
            filled += next(texts) if token_id == placeholder else [token_id]
        return filled

    def expand(
        self, ids: list[int], numbers: list[int] | None = None
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        """The whole prompt and its tiles. `numbers` are the pictures that it shows, if not all."""
        images = self._images if numbers is None else [self._images[n] for n in numbers]
        token_id, tiles = self._processor.token_id, [t for image in images for t in image.tiles]
        count, length = ids.count(token_id), sum(tile.length for tile in tiles)
        # In a chat, only the template's placeholders may decide where a picture is.
        is_expanded = count == length and numbers is None
        if count != len(tiles) and not is_expanded:
            raise self._misplaced()
        prompt: list[int] = []
        placed, done = [], 0
        for tile in tiles:
            start, run = ids.index(token_id, done), [token_id] * tile.length
            if is_expanded and ids[start : start + tile.length] != run:
                raise self._misplaced()
            prompt += ids[done:start]
            placed.append(replace(tile, start=len(prompt)))
            prompt += run
            done = start + (tile.length if is_expanded else 1)
        return prompt + ids[done:], tuple(placed)

    def lacks_some(self, ids: list[int], numbers: list[int]) -> bool:
        """Whether a chat was cut so short that it lost a tile of these pictures."""
        tiles = sum(len(self._images[number].tiles) for number in numbers)
        return ids.count(self._processor.token_id) < tiles

    def _is_expanded(self, image_tokens: int) -> bool:
        return image_tokens == sum(image.tokens for image in self._images)

    def _check_count(self, found: int) -> None:
        if found != len(self._images):
            name = self._name(self._processor.placeholder_id)
            raise BadRequest(
                f"The prompt has {name} {found} times, for {len(self._images)} pictures. "
                "Write it once for each.",
                self._field,
            )

    def _misplaced(self) -> BadRequest:
        name = self._name(self._processor.token_id)
        return BadRequest(f"The prompt has {name} where no picture is.", self._field)

    def _text(self, image: LoadedImage) -> str:
        return "".join(self._spell(part) if isinstance(part, int) else part for part in image.text)

    def _ids(self, image: LoadedImage) -> list[int]:
        if len(ids := [part for part in image.text if isinstance(part, int)]) == len(image.text):
            return ids
        return need_tokenizer(self._tokenizer, self._field).encode(self._text(image), False)

    def _spell(self, token_id: int) -> str:
        token: str | None = need_tokenizer(self._tokenizer, self._field).backend.id_to_token(
            token_id
        )
        if token is None:
            message = f"The tokenizer lacks token {token_id}, which config.json has for pictures."
            raise BadRequest(message, self._field)
        return token

    def _name(self, token_id: int) -> str:
        return self._spell(token_id) if self._tokenizer else f"token {token_id}"
