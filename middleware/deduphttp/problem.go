package deduphttp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/digest"
)

// A Problem is a refusal, in the form of RFC 9457. As a handler it writes itself
// as application/problem+json, or as a small page with its Detail if the request prefers HTML, as a browser's form does.
type Problem struct {
	Type   ProblemType `json:"type"`
	Title  string      `json:"title"`
	Status int         `json:"status"`
	Detail string      `json:"detail"` // for people; see [Message]
	Err    error       `json:"-"`      // the cause of a 5xx, which is not for the client

	// StoredKey is the request's key as the store has it, the log prints it and `dedup inspect --key`
	// takes it. It is empty for a [Form], and for a request that was refused before it had a key.
	StoredKey string `json:"-"`
}

// A ProblemType tells one kind of refusal from another.
type ProblemType string

// The handler did not run for a refused request, except with ProblemInterrupted.
// A [Webhook] has the types of [Idempotency], but for the 422 and the 410.
const (
	ProblemDuplicate           ProblemType = "urn:dedup:duplicate"            // 409 from [Lock]
	ProblemMissingField        ProblemType = "urn:dedup:missing-field"        // 400 from [Fields], [CompareFields] or [LockKey]
	ProblemAmbiguousField      ProblemType = "urn:dedup:ambiguous-field"      // 400 from [Fields] or [CompareFields]
	ProblemUsedToken           ProblemType = "urn:dedup:used-token"           // 409 from a [Form]
	ProblemMissingToken        ProblemType = "urn:dedup:missing-token"        // 400 from a [Form]
	ProblemInvalidToken        ProblemType = "urn:dedup:invalid-token"        // 400 from a [Form]
	ProblemInFlight            ProblemType = "urn:dedup:in-flight"            // 409 from [Idempotency]
	ProblemMismatch            ProblemType = "urn:dedup:mismatch"             // 422 from [Idempotency]
	ProblemNoResponse          ProblemType = "urn:dedup:no-response"          // 410 from [Idempotency]
	ProblemMissingKey          ProblemType = "urn:dedup:missing-key"          // 400 from [Idempotency]
	ProblemInvalidKey          ProblemType = "urn:dedup:invalid-key"          // 400 from [Idempotency]
	ProblemUnsupportedProtocol ProblemType = "urn:dedup:unsupported-protocol" // 415 from [Idempotency]
	ProblemUnknownCaller       ProblemType = "urn:dedup:unknown-caller"       // 401
	ProblemUnreadableBody      ProblemType = "urn:dedup:unreadable-body"      // 400
	ProblemBodyTooLarge        ProblemType = "urn:dedup:body-too-large"       // 413
	ProblemPathTooLong         ProblemType = "urn:dedup:path-too-long"        // 414
	ProblemUnavailable         ProblemType = "urn:dedup:unavailable"          // 503: the store is down
	ProblemInterrupted         ProblemType = "urn:dedup:interrupted"          // 503: the handler was cancelled, and did not answer
	ProblemInternal            ProblemType = "urn:dedup:internal"             // 500
)

// name returns the type without its prefix, such as "in-flight".
func (t ProblemType) name() string { return strings.TrimPrefix(string(t), "urn:dedup:") }

// refusalHeader has the type of a refusal, also of one that OnRefusal has replaced.
const refusalHeader = "Dedup-Refusal"

// problems has the default of each refusal. One without a detail gets it where it is made.
// A duplicate is never a 429, which clients retry by themselves.
var problems = map[ProblemType]struct {
	status        int
	title, detail string
}{
	ProblemDuplicate:      {http.StatusConflict, "Duplicate request", "This request was sent a moment ago."},
	ProblemMissingField:   {http.StatusBadRequest, "Missing field", ""},
	ProblemAmbiguousField: {http.StatusBadRequest, "Ambiguous field", ""},
	ProblemUsedToken:      {http.StatusConflict, "Token already used", "This form has already been sent."},
	ProblemMissingToken: {http.StatusBadRequest, "Missing token",
		"Send a token in the header " + TokenHeader + " or the form field " + TokenField + "."},
	ProblemInvalidToken: {http.StatusBadRequest, "Invalid token",
		"The form has expired, or the token is not for this form. Load the form again."},
	ProblemInFlight: {http.StatusConflict, "Request in progress",
		"A request with this idempotency key is still running. Try again shortly."},
	ProblemMismatch: {http.StatusUnprocessableEntity, "Idempotency key reused",
		"This idempotency key was used for a different request."},
	ProblemNoResponse: {http.StatusGone, "Response not kept",
		"A request with this idempotency key has run, but its response was not kept. " +
			"It may or may not have taken effect, and will not run again."},
	ProblemMissingKey: {http.StatusBadRequest, "Missing idempotency key", "This request needs an idempotency key."},
	ProblemInvalidKey: {http.StatusBadRequest, "Invalid idempotency key", ""},
	ProblemUnsupportedProtocol: {http.StatusUnsupportedMediaType, "Unsupported protocol",
		"The request was not processed: idempotency keys do not work here with gRPC, gRPC-Web or streams of Connect. " +
			"For a unary call, the server needs the interceptor of dedupgrpc or dedupconnect."},
	ProblemUnknownCaller:  {http.StatusUnauthorized, "Unknown caller", "The server cannot tell who sent this request."},
	ProblemUnreadableBody: {http.StatusBadRequest, "Unreadable body", "The request body did not arrive in full."},
	ProblemBodyTooLarge:   {http.StatusRequestEntityTooLarge, "Body too large", ""},
	ProblemPathTooLong:    {http.StatusRequestURITooLong, "Path too long", ""},
	ProblemUnavailable: {http.StatusServiceUnavailable, "Cannot check for duplicates",
		"The request was not processed. Try again later."},
	ProblemInterrupted: {http.StatusServiceUnavailable, "Request interrupted",
		"The request was stopped before it finished. It may or may not have taken effect."},
	ProblemInternal: {http.StatusInternalServerError, "Internal error", "The request was not processed."},
}

func newProblem(t ProblemType) *Problem {
	known := problems[t]
	return &Problem{Type: t, Title: known.title, Status: known.status, Detail: known.detail}
}

func problemf(t ProblemType, format string, args ...any) *Problem {
	p := newProblem(t)
	p.Detail = fmt.Sprintf(format, args...)
	return p
}

func problemBecause(t ProblemType, cause error) *Problem {
	p := newProblem(t)
	p.Err = cause
	return p
}

// problemOf returns the refusal for err, which is a Problem already, or an error that means the same in every mode.
func problemOf(err error) *Problem {
	if p, ok := errors.AsType[*Problem](err); ok {
		return p
	}
	if field, ok := errors.AsType[*digest.FieldError](err); ok {
		if field.IsAmbiguous {
			return problemf(ProblemAmbiguousField, "%v", field)
		}
		return problemf(ProblemMissingField, "%v", field)
	}
	if errors.Is(err, dedup.ErrUnavailable) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) {
		return problemBecause(ProblemUnavailable, err)
	}
	return problemBecause(ProblemInternal, err)
}

func (p *Problem) Error() string {
	if p.Err != nil {
		return "deduphttp: " + p.Title + ": " + p.Err.Error()
	}
	return "deduphttp: " + p.Title + ": " + p.Detail
}

// Unwrap returns Err.
func (p *Problem) Unwrap() error { return p.Err }

// addChallenge gives a 401 the WWW-Authenticate that RFC 9110 demands, unless the
// application has set its own. The real scheme is not known here. Bearer is the most
// common one, and unlike Basic it does not make a browser ask for a password.
func (p *Problem) addChallenge(header http.Header) {
	if p.Status == http.StatusUnauthorized && header.Get("WWW-Authenticate") == "" {
		header.Set("WWW-Authenticate", `Bearer realm="api"`)
	}
}

func (p *Problem) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.addChallenge(w.Header())
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Add("Vary", "Accept")
	w.Header().Del("Content-Length")
	if r != nil && isUnaryConnect(r) {
		p.writeForConnect(w)
		return
	}
	if r != nil && prefersHTML(r.Header) {
		p.writePage(w)
		return
	}
	w.Header().Set("Content-Type", "application/problem+json")
	w.WriteHeader(p.Status)
	_ = json.NewEncoder(w).Encode(p) // fails only if the client has gone
}
