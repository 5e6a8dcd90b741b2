package deduphttp

import (
	"context"
	"net/http"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// ReportOnly makes a mode refuse nothing and replay nothing, and has it tell report what it would have done.
// Every handler runs, duplicates included, and no request waits for the store. It panics with a [Form] or [Resumable].
//
// report is called once for each request that does not have a safe method, after its handler has returned. It is called
// concurrently and in the background, unless 1,000 calls of it are running. Its context has the values of the request's.
//
// The mode copies the body as the handler reads it, and then checks the store in the background. So it cannot check a request
// whose handler stops before the body's end, as a decoder may in a body of unknown length. Nor can it check one that comes
// while 1,000 checks of this middleware are open. Within a process, checks keep the order of their requests.
// Between processes, a quick retry can read "in-flight" where it would be replayed.
//
// Your functions for the caller and the key run before the handler. If one reads the body, the handler waits for that, up to [MaxBody].
//
// The checks store a fingerprint and a status, under keys of their own. So once ReportOnly is taken out, nothing from
// before is replayed or refused, and a retry of such a request runs once more. The Guard's observers hear of no check.
// [dedup.StepKey] and [dedup.Fence] do not work in the handler, and a client that hangs up cancels it, as without a mode.
func ReportOnly(report func(context.Context, Report)) Option {
	require(report != nil, "the function of ReportOnly is nil")
	return func(rt *route) { rt.reporter = newReporter(report) }
}

// A Report says what a mode with [ReportOnly] would have done with one request.
type Report struct {
	Method string
	// Path is the client's own text, and may hold a secret. For a metric's label, use Pattern.
	Path string
	// Pattern is the route's, such as "POST /orders/{id}". It is empty if no router has set one.
	Pattern string
	// StoredKey is the same for a request and its duplicates, and `dedup inspect --key` takes it. It is empty if the store was not asked.
	StoredKey string
	// Status is what the client got. It is 0 if the handler panicked, or returned an error for its framework to render.
	Status int
	// Would is "run", "replay", "unchecked", or the name of a refusal: its [ProblemType] without "urn:dedup:", such as "in-flight".
	Would string
}

// The values of [Report.Would] that are no refusal.
const (
	wouldRun       = "run"
	wouldReplay    = "replay"
	wouldUnchecked = "unchecked"
)

// A rehearsable is a mode that can have [ReportOnly].
type rehearsable interface {
	// idOf calls the user's function, if the mode has one. That may read r's body.
	idOf(r *http.Request) sentID
	// isKeyless reports whether the mode lets r pass for its lack of a key.
	isKeyless(r *http.Request, id sentID, ahead *lookahead) bool
	// planCheck does all that needs the request, and does not ask the store. Its error is a refusal, or errReentry.
	planCheck(req *request, id sentID) (plan, error)
	// verdict decides what becomes of the key. status and header count only if the ending has a response.
	verdict(ending outcome.Ending, status int, header http.Header) outcome.Verdict
}

// A plan is the rest of a mode's work on a request, and may outlive that request.
type plan struct {
	// order is the same for requests whose checks must keep their order.
	order string
	// digest, unless it is nil, must succeed before ask is called. It is apart because it takes long for a large body.
	digest func(body []byte) error
	// ask does with the store what the mode would. It returns the refusal, or nil for a run or a replay.
	ask func(context.Context, *check) error
}

// reportKey returns the key that stands for a mode's own key under ReportOnly. It is part of the stored format.
func reportKey(key string) string { return dedup.Key("http-report", hashOfName(key)) }

// rehearse is [route.protect] for a route with ReportOnly.
func (rt *route) rehearse(next http.Handler, mode rehearsable) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if outcome.IsSafe(r.Method) {
			next.ServeHTTP(w, r)
			return
		}
		t, watched := rt.beginTrial(r, mode)
		defer removeUploads(watched, r)
		var answer outcome.Response
		panicked := true // or called runtime.Goexit
		defer func() { t.end(watched, answer, panicked) }()

		switch adapter := next.(type) {
		case outcome.Watchable:
			answer = adapter.ServeWatched(watched, &t.outcome)
		case outcome.Handler: // an adapter's module may be older than this one, and then hides the response
			t.decide(errUnchecked)
			next.ServeHTTP(w, watched)
		default:
			serveWatched(next, w, watched, &t.outcome, &answer)
		}
		panicked = false
	})
}

const (
	// maxOpen limits a reporter's open checks, and also the reports that it is making in the background.
	maxOpen = 1000
	// maxDigests limits the bodies that outlive their requests. Beyond it, a request works out its own digest.
	maxDigests = 8
)

// A reporter is what the requests of one middleware with ReportOnly share.
type reporter struct {
	report    func(context.Context, Report)
	checks    semaphore
	digests   semaphore
	reporting semaphore
	turns     turns
}

func newReporter(report func(context.Context, Report)) *reporter {
	return &reporter{
		report:    report,
		checks:    make(semaphore, maxOpen),
		digests:   make(semaphore, maxDigests),
		reporting: make(semaphore, maxOpen),
	}
}

type semaphore chan struct{}

func (s semaphore) tryAcquire() bool {
	select {
	case s <- struct{}{}:
		return true
	default:
		return false
	}
}

func (s semaphore) release() { <-s }
