package deduphttp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// A request has arrived in full, and no longer depends on its client.
//
// A double click aborts the first request. If that ended the handler, or cut its
// body short, the second would be refused for nothing, and neither would place the order.
type request struct {
	*http.Request
	guard  *dedup.Guard
	ctx    context.Context
	caller string
	body   []byte

	outcome *outcome.Outcome
	kind    call.Kind // of claimed
	claimed string    // the key, once it is known
	hasRun  bool      // the mode has let the handler run

	cancel context.CancelFunc
	copies []*http.Request // whose uploads close must remove
}

// A sentID is what names a request: its idempotency key, its event's id, or the result of [LockKey].
type sentID struct {
	text    string
	refusal *Problem // why there is none
}

// isMissing reports whether the request has no key at all, not even an invalid one.
func (id sentID) isMissing() bool { return id.refusal != nil && id.refusal.Type == ProblemMissingKey }

// admit identifies the caller and reads the body. The outermost mode on a route also makes the outcome.
func (rt *route) admit(w http.ResponseWriter, r *http.Request) (*request, error) {
	caller, err := rt.identify(r)
	if err != nil {
		return nil, err
	}
	rewind(r)
	body, err := readBody(w, r, rt.maxBody)
	if err != nil {
		return nil, err
	}
	req := &request{Request: r, guard: rt.guard, caller: caller, body: body, outcome: outcome.Of(r)}
	origin := &call.Origin{Route: r.Pattern}
	ctx := origin.Under(r.Context())
	if req.outcome != nil {
		// An outer mode has detached the context, and must be able to cancel the handler.
		req.ctx, req.cancel = context.WithCancel(ctx)
		return req, nil
	}
	req.ctx, req.cancel = detach(ctx)
	req.outcome = new(outcome.Outcome)
	req.ctx = req.outcome.Bind(req.ctx, r)
	return req, nil
}

// rewind puts back a body that an outer mode has handed out, and that was read before the request came to this one.
func rewind(r *http.Request) {
	body, ok := r.Body.(*outcome.Body)
	if ok && (r.ContentLength < 0 || r.ContentLength == body.Size()) {
		_, _ = body.Seek(0, io.SeekStart) // fails only for a negative position
	}
}

// setKey notes the key that the mode is about to claim.
func (req *request) setKey(kind call.Kind, key string) {
	req.kind = kind
	req.claimed = key
}

// holdsKeyAlready reports whether an outer mode holds the key of setKey for this same request.
func (req *request) holdsKeyAlready() bool {
	holder, ok := req.ctx.Value(heldKey{req.guard, req.kind, req.claimed}).(*request)
	return ok && holder.outcome == req.outcome && holder.ctx.Err() == nil
}

// A heldKey is a context key. Its value is the *request that holds this key of the Guard's.
type heldKey struct {
	guard *dedup.Guard
	kind  call.Kind
	key   string
}

// holding returns the context for a handler that runs under the request's key.
func (req *request) holding(ctx context.Context) context.Context {
	return context.WithValue(ctx, heldKey{req.guard, req.kind, req.claimed}, req)
}

// detach returns a context that the client cannot cancel. It keeps the deadline of ctx, which is the server's own choice.
func detach(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithDeadline(context.WithoutCancel(ctx), deadline)
	}
	// Given a context that can never end, httputil.ReverseProxy watches the connection itself.
	return context.WithCancel(context.WithoutCancel(ctx))
}

func readBody(w http.ResponseWriter, r *http.Request, limit int64) ([]byte, error) {
	if r.ContentLength > limit {
		return nil, bodyTooLarge(limit)
	}
	if r.Body == nil {
		return nil, nil
	}
	body, err := readAll(http.MaxBytesReader(w, r.Body, limit), r.ContentLength)
	return body, refusalForRead(err)
}

func bodyTooLarge(limit int64) error {
	return problemf(ProblemBodyTooLarge, "The request body is over the limit of %d bytes.", limit)
}

// refusalForRead is given the error at which the reading of a body has stopped. It returns nil if that is the body's end.
func refusalForRead(err error) error {
	if over, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return bodyTooLarge(over.Limit)
	}
	// Outer middleware may have read the body and closed it.
	if err == nil || isEnd(err) || errors.Is(err, http.ErrBodyReadAfterClose) {
		return nil
	}
	return newProblem(ProblemUnreadableBody)
}

// isEnd reports whether a body has been read in full.
func isEnd(err error) bool {
	return err == io.EOF //nolint:errorlint // a wrapped io.EOF means that the body broke off
}

// trustedLength is the most room that a body gets before any of it has come. A connection's own buffers take about as much.
const trustedLength = 16 << 10

// readAll is io.ReadAll, but it does not need twice the size of a body whose length is declared.
func readAll(body io.Reader, declared int64) ([]byte, error) {
	if declared < bytes.MinRead { // io.ReadAll begins with that much room
		return io.ReadAll(body)
	}
	// A length costs nothing to declare. So a client must send an eighth of a large body before it gets room for all of it.
	var start []byte
	if declared > trustedLength {
		eighth := declared / 8
		var err error
		start, err = readAll(io.LimitReader(body, eighth), eighth)
		if err != nil || int64(len(start)) < eighth {
			return start, err
		}
	}
	all := bytes.NewBuffer(make([]byte, 0, declared+bytes.MinRead)) // ReadFrom grows a buffer that has less to spare
	all.Write(start)
	_, err := all.ReadFrom(body)
	return all.Bytes(), err
}

// copyWith returns the request as a handler expects it, with the body unread.
func (req *request) copyWith(ctx context.Context) *http.Request {
	r := req.WithContext(ctx)
	r.Body = req.outcome.NewBody(req.body)
	cloneForms(r)
	req.copies = append(req.copies, r)
	return r
}

// cloneForms is for a shallow copy of a request, on which ParseMultipartForm would add to the forms of the original.
func cloneForms(copied *http.Request) {
	copied.Form = maps.Clone(copied.Form)
	copied.PostForm = maps.Clone(copied.PostForm)
}

func (req *request) close() {
	req.cancel()
	for _, r := range req.copies {
		removeUploads(r, req.Request)
	}
}

// removeUploads is for a copy of a request, since the server removes the uploads of the original only.
func removeUploads(copied, original *http.Request) {
	if copied.MultipartForm != nil && copied.MultipartForm != original.MultipartForm {
		_ = copied.MultipartForm.RemoveAll() // as the server does
	}
}

// path is the path that the client asked for, however it was escaped. r.URL would
// not do: http.StripPrefix gives /v1/pay and /v2/pay the same one.
func (req *request) path() string {
	u, err := url.ParseRequestURI(req.RequestURI)
	if err != nil {
		u = req.URL
	}
	segments := strings.Split(u.EscapedPath(), "/")
	for i, segment := range segments {
		segment, _ = url.PathUnescape(segment) // EscapedPath is always valid
		segments[i] = segmentEscaper.Replace(segment)
	}
	return strings.Join(segments, "/")
}

var segmentEscaper = strings.NewReplacer("%", "%25", "/", "%2F")

// key returns a key that is scoped by the request's caller, method and path. It is part of the stored format.
func (req *request) key(mode string, parts ...string) (string, error) {
	return limitedKey(append([]string{mode, req.caller, req.Method, req.path()}, parts...)...)
}

// limitedKey is [dedup.Key], with a refusal for a key that the Guard would not take.
func limitedKey(parts ...string) (string, error) {
	key := dedup.Key(parts...)
	if len(key) > dedup.MaxKey {
		return "", problemf(ProblemPathTooLong, "The path and the caller's name are over the limit of %d bytes.", dedup.MaxKey)
	}
	return key, nil
}
