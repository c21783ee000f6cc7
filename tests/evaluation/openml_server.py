"""A mock of OpenML's HTTP API. Every dataset is iris, and its id selects a failure mode."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from sklearn.datasets import load_iris

CLASSIFICATION_ID = 61
REGRESSION_ID = 2
UNKNOWN_ID = 3
TRUNCATED_ID = 4
SERVER_ERROR_ID = 5
UNRESPONSIVE_ID = 6
BUSY_ID = 7
DATE_COLUMN_ID = 8
LATIN_1_ID = 10
# Two datasets of TabArena. Only the first has a task with folds.
ANNEAL_ID = 46906
CREDIT_ID = 46918
ANNEAL_TASK_ID = 363614

IRIS = load_iris(as_frame=True).frame.set_axis([*"abcd", "species"], axis=1)
TEST_FOLDS = np.random.default_rng(0).integers(3, size=(2, len(IRIS)))  # [repeats, rows]
NAMESPACE = 'xmlns:oml="http://openml.org/openml"'


def make_arff(attribute_types, rows):
    attributes = "".join(f"@attribute {name} {type_name}\n" for name, type_name in attribute_types.items())
    return f"@relation data\n{attributes}@data\n{rows}".encode()


IRIS_ARFF = make_arff(dict.fromkeys("abcd", "numeric") | {"species": "{0,1,2}"}, IRIS.to_csv(index=False, header=False))
UNPARSABLE_ARFF = {
    DATE_COLUMN_ID: IRIS_ARFF.replace(b"a numeric", b'a date "yyyy"'),
    LATIN_1_ID: b"% K\xf6ln\n" + IRIS_ARFF,
}


def make_splits_arff():
    rows = [
        f"{'TEST' if TEST_FOLDS[repeat, row] == fold else 'TRAIN'},{row},{repeat},{fold}\n"
        for repeat, fold, row in np.ndindex(2, 3, len(IRIS))
    ]
    return make_arff({"type": "{TRAIN,TEST}"} | dict.fromkeys(("rowid", "repeat", "fold"), "numeric"), "".join(rows))


def make_elements(**fields):
    return "".join(f"<oml:{name}>{value}</oml:{name}>" for name, value in fields.items())


def make_document(root, content):
    return f"<oml:{root} {NAMESPACE}>{content}</oml:{root}>".encode()


def make_suite_xml(suite_id):
    elements = make_elements(
        id=suite_id,
        alias="pair",
        main_entity_type="task",
        name="n",
        description="d",
        status="active",
        creation_date="2020-01-01T00:00:00",
        creator=1,
        data=make_elements(data_id=CLASSIFICATION_ID) + make_elements(data_id=UNKNOWN_ID),
        tasks=make_elements(task_id=1),
    )
    return make_document("study", elements)


def make_task_xml(base_url):
    dataset = make_elements(data_set_id=ANNEAL_ID, target_feature="species")
    procedure = make_elements(id=1, type="crossvalidation", data_splits_url=f"{base_url}/splits/0")
    procedure += '<oml:parameter name="number_repeats">2</oml:parameter>'
    procedure += '<oml:parameter name="number_folds">3</oml:parameter>'
    elements = make_elements(task_id=ANNEAL_TASK_ID, task_type_id=1, task_type="Supervised Classification")
    elements += f'<oml:input name="source_data">{make_elements(data_set=dataset)}</oml:input>'
    elements += f'<oml:input name="estimation_procedure">{make_elements(estimation_procedure=procedure)}</oml:input>'
    return make_document("task", elements)


def make_features_xml():
    features = []
    for index, name in enumerate(IRIS):
        is_nominal = name == "species"
        elements = make_elements(index=index, name=name, data_type="nominal" if is_nominal else "numeric")
        if is_nominal:
            elements += "".join(make_elements(nominal_value=value) for value in range(3))
        features.append(make_elements(feature=elements + make_elements(number_of_missing_values=0)))
    return make_document("data_features", "".join(features))


def make_description_xml(dataset_id, base_url):
    elements = make_elements(
        id=dataset_id,
        name=f"iris{dataset_id}",
        version=1,
        description="d",
        format="ARFF",
        url=f"{base_url}/file/{dataset_id}",
        status="active",
        default_target_attribute="d" if dataset_id == REGRESSION_ID else "species",
        md5_checksum=hashlib.md5(UNPARSABLE_ARFF.get(dataset_id, IRIS_ARFF)).hexdigest(),
    )
    if dataset_id in UNPARSABLE_ARFF:
        elements += make_elements(parquet_url=f"{base_url}/bucket/dataset_{dataset_id}.pq")
    return make_document("data_set_description", elements)


class MockOpenmlServer(ThreadingHTTPServer):
    """Listens on a free loopback port, and records the path of each GET request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.base_url = f"http://127.0.0.1:{self.server_port}"
        self.requested_paths = []
        self.truncates_file = True
        self.is_closing = threading.Event()


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.path.startswith("/bucket"):
            self.serve_bucket()
            return
        *_, route, resource_id = self.path.partition("?")[0].split("/")
        if int(resource_id) == UNRESPONSIVE_ID:
            self.server.is_closing.wait()
            return
        status, body = self.make_response(route, int(resource_id))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.serve_bucket()

    def make_response(self, route, resource_id):
        if resource_id == BUSY_ID and self.server.requested_paths.count(self.path) == 1:
            return 503, b"<html><body>Service Unavailable</body></html>"
        if route == "study":
            return 200, make_suite_xml(resource_id)
        if route == "task":
            return (200, make_task_xml(self.server.base_url)) if resource_id == ANNEAL_TASK_ID else (500, b"")
        if route == "splits":
            return 200, make_splits_arff()
        if route == "features":
            return 200, make_features_xml()
        if resource_id == UNKNOWN_ID:
            return 412, make_document("error", make_elements(code=111, message="Unknown dataset"))
        if resource_id == SERVER_ERROR_ID:
            return 500, b""
        if route != "file":
            return 200, make_description_xml(resource_id, self.server.base_url)
        if resource_id == TRUNCATED_ID and self.server.truncates_file:
            return 200, IRIS_ARFF[:-500]
        return 200, UNPARSABLE_ARFF.get(resource_id, IRIS_ARFF)

    def serve_bucket(self):
        """Respond as the object store that holds OpenML's Parquet files."""
        parquet = IRIS.astype({"species": "category"}).to_parquet()
        body = b"<LocationConstraint/>" if "location" in self.path else parquet
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", "1")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
