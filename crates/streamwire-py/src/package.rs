//! What this module uses of the package's Python files. Each is imported when it is first needed.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

macro_rules! imports {
    ($($function:ident = $module:literal . $name:literal;)+) => {$(
        pub fn $function(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
            crate::process::guard_thread();
            static FOUND: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            FOUND.import(py, concat!("streamwire.", $module), $name)
        }
    )+};
}

imports! {
    any = "_constants"."ANY";
    null = "_constants"."NULL";
    new_error = "_errors"."new";
    read = "_arrays"."read";
    readers = "_arrays"."READERS";
    ndarray = "_arrays"."NDARRAY";
    stream_handle = "_arrays"."stream_handle";
    current_stream = "_arrays"."current_stream";
    form_of = "_arrays"."form_of";
    integers = "_arrays"."integers";
    dtype_name = "_arrays"."dtype_name";
    describe = "_items"."describe";
    destinations = "_items"."destinations";
    ordered_dict = "_items"."OrderedDict";
    is_named_tuple = "_items"."is_named_tuple";
    write_marker = "_arrays"."write_marker";
    slots = "_items"."slots";
    dumps = "_items"."dumps";
    loads = "_items"."loads";
    finish_arrays = "_items"."finish";
    handle_argument = "_arrays"."handle_argument";
    buffer_of = "_buffer"."of_allocation";
    finish = "_asyncio"."finish";
    finish_round = "_asyncio"."finish_round";
    receive = "_asyncio"."receive";
}
