"""From files to token ids: sources, readers, formats, chat templates, images, the cache, packing and collation."""
