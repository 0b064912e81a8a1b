// Lets AT_DISPATCH_*(tensor.type(), ...) compile. A template, so that no torch header is needed here.
#pragma once
#ifdef __cplusplus
namespace detail {
template <typename TypeProperties>
inline auto scalar_type(const TypeProperties& type) -> decltype(type.scalarType()) {
    return type.scalarType();
}
}  // namespace detail
#endif
