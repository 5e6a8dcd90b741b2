package deduphttp

import (
	"cmp"
	"encoding/json"
	"mime"
	"net/http"
	"strings"

	"github.com/dedup/dedup/middleware/internal/digest"
)

// gRPC, gRPC-Web and the streams of Connect answer 200 whatever happens, and put the
// outcome into a trailer or into the last frame of the body, which may be compressed.
// A unary call of Connect uses HTTP's own statuses, and is an ordinary request.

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

func isUnaryConnect(r *http.Request) bool { return digest.IsConnect(r) && !hidesFailure(r) }

// mismatchOf returns the 422 for r. Without its schema, some spellings of one message of Connect cannot be told from two messages.
func mismatchOf(r *http.Request) *Problem {
	p := newProblem(ProblemMismatch)
	if isUnaryConnect(r) {
		p.Detail += " If this is the same message in other bytes, the server needs the interceptor dedupconnect.NewInterceptor in place of deduphttp."
	}
	return p
}

// writeForConnect adds the message of an error of Connect. Its clients read no other media type, and would show only the status.
// They take the error's code from that status.
func (p *Problem) writeForConnect(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(p.Status)
	_ = json.NewEncoder(w).Encode(struct { // fails only if the client has gone
		*Problem
		Message string `json:"message"`
	}{p, p.Detail})
}
