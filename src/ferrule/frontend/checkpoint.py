"""What the front end reads of a model's files: all but the weights."""

from msgspec.structs import replace

from ferrule.core.messages import Start
from ferrule.core.settings import Settings
from ferrule.frontend.jobs import Job
from ferrule.text.detokenizer import Detokenizer
from ferrule.text.generation import end_token_ids, sampling_defaults
from ferrule.text.template import ChatTemplate
from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.config import read_config
from ferrule.weights.hub import find_model, find_tokenizer


class Checkpoint:
    def __init__(self, settings: Settings) -> None:
        """Fetch the model and its draft, and load the tokenizer. Blocks; raises StartError."""
        weights, cache = settings.load_format != "dummy", settings.download_dir
        self.folder = find_model(settings.model_path, settings.revision, cache, weights)
        self.config = read_config(self.folder, settings.json_model_override_args)
        from_model = settings.sampling_defaults == "model"
        self.sampling_defaults = sampling_defaults(self.folder) if from_model else {}
        self.tokenizer: Tokenizer | None = None
        self.template: ChatTemplate | None = None
        if not settings.skip_tokenizer_init:
            self.tokenizer = Tokenizer(find_tokenizer(settings, self.folder))
            self.template = ChatTemplate(self.tokenizer, settings.chat_template)
        self.end_tokens = end_token_ids(self.folder, self.config, self.tokenizer)
        # The worker is given folders, since its watchdog allows no download.
        if self.tokenizer:
            settings = replace(settings, tokenizer_path=str(self.tokenizer.folder))
        if name := settings.speculative_draft_model_path:
            draft = find_model(name, settings.speculative_draft_model_revision, cache, weights)
            settings = replace(settings, speculative_draft_model_path=str(draft))
        self._worker_settings = settings

    def start_message(self, replica: int, host_bytes: int) -> Start:
        return Start(
            self._worker_settings,
            str(self.folder),
            str(self.tokenizer.folder) if self.tokenizer else None,
            self.tokenizer.size if self.tokenizer else None,
            self.end_tokens,
            replica=replica,
            host_bytes=host_bytes,
        )

    def detokenizer(self, job: Job) -> Detokenizer | None:
        if not self.tokenizer:
            return None
        skip, keep = job.text.skip_special_tokens, job.text.keep_special
        return Detokenizer(self.tokenizer, job.request.prompt, skip, keep)
