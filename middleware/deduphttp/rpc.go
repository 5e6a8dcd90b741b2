package deduphttp

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"io"
	"mime"
	"net/http"
	"strings"

	"github.com/dedup/dedup/middleware/internal/digest"
	"github.com/dedup/dedup/middleware/internal/protomap"
)

// gRPC, gRPC-Web and the streams of Connect answer 200 whatever happens, and put the
// outcome into a trailer or into the last frame of the body, which may be compressed.
// A unary call of Connect uses HTTP's own statuses, and is an ordinary request,
// unless its bytes differ from try to try.

// statusClientClosed is what Connect and grpc-gateway answer for a cancelled handler.
const statusClientClosed = 499

// hidesFailure reports whether r is in one of those protocols. A mode that stores responses would replay their failures as successes.
func hidesFailure(r *http.Request) bool {
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	protocol, _, _ := strings.Cut(mediaType, "+")
	switch protocol {
	case "application/grpc", "application/grpc-web", "application/grpc-web-text", "application/connect":
		return true
	}
	return false
}

// hasFailedGRPCStatus looks at the headers and trailers of a handler that has returned. It does not see
// a failure that stands in the body.
func hasFailedGRPCStatus(header http.Header) bool {
	code := cmp.Or(header.Get("Grpc-Status"), header.Get(http.TrailerPrefix+"Grpc-Status"))
	return code != "" && code != "0"
}

// isUnaryConnect goes by a header that Connect's clients send, and that other clients with protocol buffers do not.
func isUnaryConnect(r *http.Request) bool {
	return r.Header.Get("Connect-Protocol-Version") != "" && !hidesFailure(r)
}

// checkComparable refuses a call of Connect whose retry may have other bytes, if the bytes count. Go writes the entries of a
// map in a new order each time, so [Idempotency] would take most retries for a mismatch, and a [Lock] would let them through.
//
// To ignore the order would not do. Without the schema a map looks like a list of pairs, whose order can matter.
func checkComparable(req *request, scope digest.Scope) error {
	if scope != digest.WholePayload || !isUnaryConnect(req.Request) || isFromJavaScript(req.Request) {
		return nil
	}
	mediaType, _, _ := mime.ParseMediaType(req.Header.Get("Content-Type"))
	if mediaType != "application/proto" {
		return nil
	}
	message, isWhole := unpack(req.body, req.Header.Get("Content-Encoding"))
	if isWhole && !protomap.MayHold(message) {
		return nil
	}
	return problemf(ProblemUnsupportedProtocol, "The request was not processed: this binary message of Connect may hold a map, "+
		"whose order changes in a retry. Send it as JSON, or have the server use the interceptor dedupconnect.NewInterceptor in place of deduphttp.")
}

// isFromJavaScript reports whether the client keeps a map in a JavaScript object, whose order does not change.
func isFromJavaScript(r *http.Request) bool {
	return strings.HasPrefix(r.UserAgent(), "Mozilla/") || strings.HasPrefix(r.UserAgent(), "connect-es/")
}

// maxUnpacked bounds the memory that a small compressed body can take. It is gRPC's default limit for a message.
const maxUnpacked = 4 << 20

// unpack reports false if it cannot get at all of the message.
func unpack(body []byte, encoding string) (message []byte, isWhole bool) {
	if encoding != "gzip" {
		return body, encoding == "" || encoding == "identity"
	}
	packed, err := gzip.NewReader(bytes.NewReader(body))
	if err != nil {
		return body, true // outer middleware has unpacked it, or the handler will refuse it
	}
	message, _ = io.ReadAll(io.LimitReader(packed, maxUnpacked+1)) // the handler will refuse a body that is damaged
	return message, len(message) <= maxUnpacked
}

// writeForConnect adds the two members of an error of Connect. Its clients read no other media type, and would show only the status.
func (p *Problem) writeForConnect(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(p.Status)
	_ = json.NewEncoder(w).Encode(struct { // fails only if the client has gone
		*Problem
		Code    string `json:"code"`
		Message string `json:"message"`
	}{p, "unimplemented", p.Detail})
}
