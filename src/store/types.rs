//! Lets queries bind and read the model's types.

use sqlx::encode::IsNull;
use sqlx::error::BoxDynError;
use sqlx::{Any, Database, Decode, Encode, Type};

use crate::error::Error;
use crate::model::ids::{
    FileId, InstanceId, JobId, LeaseKey, NoteId, SessionId, TunnelId, TurnId, WorkerId,
};
use crate::model::time::UnixMicros;

type Arguments = <Any as Database>::ArgumentBuffer;
type TypeInfo = <Any as Database>::TypeInfo;
type ValueRef<'r> = <Any as Database>::ValueRef<'r>;

/// Stores each of these id types as text. A column that holds an invalid id fails to decode.
macro_rules! store_as_text {
    ($($name:ident),+) => {$(
        impl Type<Any> for $name {
            fn type_info() -> TypeInfo {
                <str as Type<Any>>::type_info()
            }
        }

        impl Encode<'_, Any> for $name {
            fn encode_by_ref(&self, arguments: &mut Arguments) -> Result<IsNull, BoxDynError> {
                <&str as Encode<Any>>::encode(self.as_str(), arguments)
            }
        }

        impl<'r> Decode<'r, Any> for $name {
            fn decode(value: ValueRef<'r>) -> Result<Self, BoxDynError> {
                let text = <&str as Decode<Any>>::decode(value)?;
                text.parse().map_err(|error: Error| error.to_string().into())
            }
        }
    )+};
}

store_as_text!(FileId, InstanceId, JobId, LeaseKey, NoteId, SessionId, TunnelId, TurnId, WorkerId);

impl Type<Any> for UnixMicros {
    fn type_info() -> TypeInfo {
        <i64 as Type<Any>>::type_info()
    }

    fn compatible(column_type: &TypeInfo) -> bool {
        <i64 as Type<Any>>::compatible(column_type)
    }
}

impl Encode<'_, Any> for UnixMicros {
    fn encode_by_ref(&self, arguments: &mut Arguments) -> Result<IsNull, BoxDynError> {
        <i64 as Encode<Any>>::encode(self.as_i64(), arguments)
    }
}

impl<'r> Decode<'r, Any> for UnixMicros {
    fn decode(value: ValueRef<'r>) -> Result<Self, BoxDynError> {
        <i64 as Decode<Any>>::decode(value).map(Self::from_i64)
    }
}
