// Versions as one number, for `#if RANKWIRE_VERSION >= RANKWIRE_VERSION_CODE(0, 2, 0)`.
#define RANKWIRE_VERSION_CODE(major, minor, patch) ((major) * 10000 + (minor) * 100 + (patch))
#define RANKWIRE_VERSION \
  RANKWIRE_VERSION_CODE(RANKWIRE_VERSION_MAJOR, RANKWIRE_VERSION_MINOR, RANKWIRE_VERSION_PATCH)

// These tell the library the size that a struct had when the caller was compiled, so that it can grow.
#define rankwire_listener_new(...) rankwire_listener_new_sized(sizeof(rankwire_socket_options), __VA_ARGS__)
#define rankwire_listener_adopt(...) rankwire_listener_adopt_sized(sizeof(rankwire_socket_options), __VA_ARGS__)
#define rankwire_dial_endpoint(...) rankwire_dial_endpoint_sized(sizeof(rankwire_socket_options), __VA_ARGS__)
#define rankwire_dial_address(...) rankwire_dial_address_sized(sizeof(rankwire_socket_options), __VA_ARGS__)
#define rankwire_proxy_start(...) rankwire_proxy_start_sized(sizeof(rankwire_handler), __VA_ARGS__)
#define rankwire_proxy_new(...) rankwire_proxy_new_sized(sizeof(rankwire_handler), __VA_ARGS__)
#define rankwire_client_call(...) rankwire_client_call_sized(sizeof(rankwire_proxy_request), __VA_ARGS__)
#define rankwire_client_icall(...) rankwire_client_icall_sized(sizeof(rankwire_proxy_request), __VA_ARGS__)
#define rankwire_client_post(...) rankwire_client_post_sized(sizeof(rankwire_proxy_request), __VA_ARGS__)

