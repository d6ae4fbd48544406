"""A KV connector that moves nothing, and notes in a file which prefills' blocks are pinned."""

import json
import os
import uuid
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)


class Nothing(KVConnectorMetadata):
    pass


class Connector(KVConnectorBase_V1):
    def request_finished(self, request, block_ids):
        transfer = request.kv_transfer_params or {}
        self._release(transfer)
        if not transfer.get("do_remote_decode"):
            return False, None
        pin = Path(os.environ["PINS"], uuid.uuid4().hex)
        pin.write_text(json.dumps(block_ids))
        return False, {"do_remote_prefill": True, "pin": pin.name}

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        self._release(request.kv_transfer_params or {})

    def _release(self, transfer):
        if transfer.get("do_remote_prefill"):
            Path(os.environ["PINS"], transfer["pin"]).unlink(missing_ok=True)
            transfer["do_remote_prefill"] = False

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return Nothing()

    def start_load_kv(self, *_, **__):
        pass

    wait_for_layer_load = save_kv_layer = wait_for_save = start_load_kv
