//! Loading a library with all of its functions at once, so that a missing one is an error and no later panic.

/// Declares `Library`, with a field for each function.
macro_rules! library {
    ($($field:ident = $symbol:ident($($parameter:ty),*) -> $result:ty;)*) => {
        struct Library {
            $($field: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Library {
            /// Loads the file `name` for good, or says why it cannot.
            fn load(name: &str) -> Result<Self, String> {
                // SAFETY: loading runs only the library's initialisers, and the types are those of its header.
                let load = || unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(name)?));
                    Ok(Self { $($field: *library.get(stringify!($symbol))?,)* })
                };
                load().map_err(|error: libloading::Error| {
                    std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
                })
            }
        }
    };
}

pub(super) use library;
