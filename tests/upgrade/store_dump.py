"""Converts a store of format 1 to JSON values and back, without any of dtnd's code."""

import lmdb

TABLE_NAMES = "meta", "data", "index", "notes", "arrived", "rows"


def open_environment(store_directory, **options):
    return lmdb.open(str(store_directory), max_dbs=len(TABLE_NAMES), lib_version=0, **options)


def dump_store(state_directory):
    """Return the label, the last transaction id and every record of a stopped node's store."""
    store_directory, tables = state_directory / "store", {}
    with open_environment(store_directory, readonly=True, lock=False) as environment:
        for name in TABLE_NAMES:
            table = environment.open_db(name.encode(), create=False)
            with environment.begin(table) as transaction:
                tables[name] = {key.hex(): value.hex() for key, value in transaction.cursor()}
        transaction_id = environment.info()["last_txnid"]
    (label_path,) = store_directory.glob("format-*")
    return {"label": label_path.name, "transaction_id": transaction_id, "tables": tables}


def restore_store(dump, state_directory):
    """Create a state directory whose store has the keys and values of `dump`, byte for byte."""
    store_directory = state_directory / "store"
    state_directory.mkdir(mode=0o700)
    with open_environment(store_directory, sync=False, mode=0o700) as environment:
        tables = {name: environment.open_db(name.encode()) for name in TABLE_NAMES}
        # Record headers hold transaction ids, so later commits must get higher ones.
        while True:
            with environment.begin(write=True) as transaction:
                for name, records in dump["tables"].items():
                    for key, value in records.items():
                        transaction.put(bytes.fromhex(key), bytes.fromhex(value), db=tables[name])
            if environment.info()["last_txnid"] >= dump["transaction_id"]:
                break
    (store_directory / dump["label"]).touch(0o600)
