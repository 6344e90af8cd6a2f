"""The data pipeline, from files to packed micro-batches. data.py calls it, in this order:

    sources.py, readers/    a name in `dataset` -> raw rows (record.py)
    formats.py              a raw row -> a conversation or plain text (columns.py, messages.py)
    token_rows.py           a raw row that holds token ids -> those
    chat/                   a conversation -> token ids, and the spans of its answers
    cache.py                runs those steps once (tokenization.py, workers.py), and keeps the result (store.py)
    sampling.py             which rows are held out, and which make an epoch of a mix
    report.py               what was kept and dropped, and a preview of the masks
    shuffle.py, packing.py  which rows make a step, and which go to each rank and micro-batch
    collation.py            sequences -> one packed micro-batch, built ahead of time by prefetch.py

The image*.py files add images to these steps.
This file imports nothing, so that tools can use sources.py without torch.
"""
