"""`push_to_hub`: uploading final/ to the Hugging Face Hub."""

import shlex
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from zeroloop.config import Settings, UserError, notice, print_rank0


def repository_name(settings: Settings) -> str:
    return settings.hub_model_id or Path(str(settings.output_dir)).resolve().name


def check_upload_settings(settings: Settings) -> None:
    """Find before training what would make the upload fail after it. This uses no network."""
    if not settings.push_to_hub:
        if settings.hub_model_id:
            notice("hub_model_id is set without push_to_hub, so nothing will be uploaded.")
        return
    if settings.save_nothing:
        raise UserError("push_to_hub uploads final/, which save_nothing turns off. Keep one of them.")
    try:
        validate_repo_id(repository_name(settings))
    except HFValidationError:
        raise UserError(
            f"{repository_name(settings)!r} cannot name a repository on the Hub. "
            "Set hub_model_id to NAME or OWNER/NAME, in letters, digits, '-', '_' and '.'."
        ) from None
    if not get_token():
        notice("push_to_hub will need a token. Before the run ends, log in on this machine with: hf auth login")


def upload_final(settings: Settings, final: Path) -> None:
    """One commit holds all the files, so the repository never has a part of them."""
    api = HfApi()
    name = repository_name(settings)
    print_rank0(f"Uploading {final} to {name}.")
    try:
        name = create_repository(api, name, settings.hub_private_repo)
        api.upload_folder(repo_id=name, folder_path=final, commit_message="Upload the trained model")
    except UserError:
        raise
    except Exception as error:  # the Hub's client lets all kinds of network and disk errors through
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        command = ["hf", "upload", name, str(final), "."]
        if settings.hub_private_repo:
            command.append("--private")
        raise UserError(
            f"The run is finished and {final} is complete, but its upload to {name} failed: {reason}. "
            "Check the network, and that HF_TOKEN may write there. To retry, give the same command again, "
            f"which trains nothing, or run: {shlex.join(command)}"
        ) from None
    print_rank0(f"Uploaded it to {api.endpoint}/{name}.")


def create_repository(api: HfApi, name: str, private: bool) -> str:
    """Returns its name with the owner. One that exists keeps its visibility, so that is checked."""
    try:
        return api.create_repo(name, private=private).repo_id
    except HfHubHTTPError as error:
        # A token that may write to one repository alone is forbidden to create it again.
        if error.response.status_code not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN):
            raise
    name = api.create_repo(name, private=private, exist_ok=True).repo_id
    if private and not api.model_info(name).private:
        raise UserError(
            f"The run is finished, but nothing was uploaded, since {name} exists and is public. "
            "Give the same command again with --hub_private_repo false, or with another --hub_model_id."
        )
    return name
