package deduphttp_test

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/testnet"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// A script is a base transport that gives its answers in turn, and the last one for ever.
type script struct {
	answers []answer
	keys    []string
	bodies  []string
	times   []time.Duration
	began   time.Time
	open    int // bodies of requests and responses
}

type answer func() (*http.Response, error)

func replying(status int, headers ...string) answer {
	return func() (*http.Response, error) {
		resp := &http.Response{StatusCode: status, Header: http.Header{}, Body: io.NopCloser(strings.NewReader("body"))}
		for pair := range slices.Chunk(headers, 2) {
			resp.Header.Set(pair[0], pair[1])
		}
		return resp, nil
	}
}

func streaming(contentType string, body io.Reader) answer {
	return func() (*http.Response, error) {
		return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {contentType}}, Body: io.NopCloser(body)}, nil
	}
}

func failing(err error) answer { return func() (*http.Response, error) { return nil, err } }

func (s *script) RoundTrip(r *http.Request) (*http.Response, error) {
	defer r.Body.Close()
	body, _ := io.ReadAll(r.Body)
	s.keys, s.bodies, s.times = append(s.keys, r.Header.Get("Idempotency-Key")), append(s.bodies, string(body)), append(s.times, time.Since(s.began))
	resp, err := s.answers[min(len(s.keys), len(s.answers))-1]()
	if err == nil {
		resp.Request, resp.Body = r, s.counted(resp.Body)
	}
	return resp, err
}

type countedBody struct {
	io.Reader
	open *int
}

func (b countedBody) Close() error { *b.open--; return nil }

func (s *script) counted(body io.Reader) io.ReadCloser { s.open++; return countedBody{body, &s.open} }

// play sends a payment through Transport, and describes what comes back.
func play(t *testing.T, adjust func(*http.Request) *http.Request, answers ...answer) (s *script, got string) {
	synctest.Test(t, func(t *testing.T) {
		s = &script{answers: answers, began: time.Now()}
		r, err := http.NewRequest(http.MethodPost, "http://shop.invalid/pay", strings.NewReader("item=tea"))
		must(t, err)
		r.GetBody = func() (io.ReadCloser, error) { return s.counted(strings.NewReader("item=tea")), nil }
		if adjust != nil {
			r = adjust(r)
		}
		before := fmt.Sprint(r.Header)
		if resp, err := deduphttp.Transport(s).RoundTrip(r); err != nil {
			got = err.Error()
		} else {
			got = describe(resp)
		}
		if fmt.Sprint(r.Header) != before || s.open != 0 {
			t.Errorf("the caller's request now has %v, and %d bodies are open", r.Header, s.open)
		}
	})
	return s, got
}

var inFlight = replying(http.StatusConflict, "Dedup-Refusal", "urn:dedup:in-flight")

func TestWhatTransportRetries(t *testing.T) {
	broken := iotest.ErrReader(io.ErrUnexpectedEOF)
	for name, test := range map[string]struct {
		first answer
		want  string
	}{
		"502":                     {replying(502), "201"},
		"503":                     {replying(503), "201"},
		"504":                     {replying(504), "201"},
		"in flight":               {inFlight, "201"},
		"a refused connection":    {failing(&net.OpError{Op: "dial", Err: io.ErrClosedPipe}), "201"},
		"a time-out":              {failing(context.DeadlineExceeded), "201"},
		"a broken body":           {streaming(typeJSON, broken), "201"},
		"500":                     {replying(500), "500 body"},
		"429":                     {replying(429), "429 body"},
		"the handler's own 409":   {replying(409), "409 body"},
		"a lock's 409":            {replying(409, "Dedup-Refusal", "urn:dedup:duplicate"), "409 body"},
		"a replayed 503":          {replying(503, "Idempotent-Replayed", "true"), "503 replayed body"},
		"a host that is unknown":  {failing(&net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}}), "dial"},
		"an alert of TLS":         {failing(&net.OpError{Op: "remote error", Err: io.ErrClosedPipe}), "remote"},
		"a body that is not gzip": {streaming(typeJSON, iotest.ErrReader(gzip.ErrHeader)), "gzip"},
		"a fault of the caller":   {failing(errors.New("unsupported protocol")), "unsupported"},
		"a wait beyond the limit": {replying(503, "Retry-After", "99999999999999999999"), "503 body"},
		"a stream of events":      {streaming("text/event-stream; charset=utf-8", broken), "unexpected EOF"},
		"a body too long to keep": {streaming(typeJSON, io.MultiReader(strings.NewReader(strings.Repeat("x", 2*dedup.MaxResult)), broken)), "unexpected EOF"},
	} {
		s, got := play(t, nil, test.first, replying(201))
		if !strings.HasPrefix(got, test.want) || len(s.keys[0]) < 22 || len(slices.Compact(s.keys)) != 1 || s.bodies[len(s.bodies)-1] != "item=tea" {
			t.Errorf("after %s: %q, with the keys %q and the bodies %q", name, got, s.keys, s.bodies)
		}
	}
}

// breakingOff gives the status and headers of whole, and a body that ends too soon.
func breakingOff(whole answer) answer {
	return func() (*http.Response, error) {
		resp, err := whole()
		resp.Body = io.NopCloser(iotest.ErrReader(io.ErrUnexpectedEOF))
		return resp, err
	}
}

func TestTransportDoesNotRunAHandlerAgain(t *testing.T) {
	for name, test := range map[string]struct {
		first answer
		want  string
	}{
		"a 502":                       {replying(502, "Dedup-Ran", "true"), "502 body"},
		"a 503 with Retry-After":      {replying(503, "Dedup-Ran", "true", "Retry-After", "1"), "503 body"},
		"a 409 that was passed up":    {replying(409, "Dedup-Ran", "true", "Dedup-Refusal", "urn:dedup:in-flight"), "409 body"},
		"a body that breaks off":      {breakingOff(replying(500, "Dedup-Ran", "true")), "unexpected EOF"},
		"values that a proxy joined":  {replying(503, "Dedup-Ran", "resumable, true"), "503 body"},
		"an outcome that is unknown":  {replying(410, "Dedup-Refusal", "urn:dedup:no-response"), "410 body"},
		"a resumable 503":             {replying(503, "Dedup-Ran", "resumable"), "201 body"},
		"a resumable 500":             {replying(500, "Dedup-Ran", "resumable"), "500 body"},
		"a resumable one that breaks": {breakingOff(replying(503, "Dedup-Ran", "resumable")), "201 body"},
	} {
		if s, got := play(t, nil, test.first, replying(201)); got != test.want {
			t.Errorf("after %s: %q in %d tries, want %q", name, got, len(s.keys), test.want)
		}
	}
}

func TestWhichRequestsGetAKeyAndRetries(t *testing.T) {
	set := func(change func(*http.Request)) func(*http.Request) *http.Request {
		return func(r *http.Request) *http.Request { change(r); return r }
	}
	for name, test := range map[string]struct {
		change       func(*http.Request)
		tries, chars int
	}{
		"a GET":                   {func(r *http.Request) { r.Method = "" }, 1, 0},
		"a body with no way back": {func(r *http.Request) { r.GetBody = nil }, 1, 28},
		"a body that is gone":     {func(r *http.Request) { r.GetBody = func() (io.ReadCloser, error) { return nil, io.EOF } }, 1, 28},
		"no body":                 {func(r *http.Request) { r.Method, r.Header, r.Body, r.GetBody = "DELETE", nil, http.NoBody, nil }, 2, 28},
		"its own key":             {func(r *http.Request) { r.Header.Set("Idempotency-Key", "own") }, 2, 3},
		"one in lower case":       {func(r *http.Request) { r.Header["idempotency-key"] = []string{"own"} }, 2, 0},
		"an empty one":            {func(r *http.Request) { r.Header.Set("Idempotency-Key", " ") }, 2, 28},
	} {
		if s, _ := play(t, set(test.change), replying(503), replying(201)); len(s.keys) != test.tries || len(s.keys[0]) != test.chars {
			t.Errorf("with %s, the tries have the keys %q", name, s.keys)
		}
	}
}

func TestTransportQuotesOnlyItsOwnKeys(t *testing.T) {
	s, _ := play(t, nil, replying(201))
	if !regexp.MustCompile(`^"[A-Z2-7]{26}"$`).MatchString(s.keys[0]) {
		t.Errorf("it made the key %s", s.keys[0])
	}
	for _, own := range []string{`bare`, `"quoted"`} {
		s, _ := play(t, func(r *http.Request) *http.Request { r.Header.Set("Idempotency-Key", own); return r }, replying(201))
		if s.keys[0] != own {
			t.Errorf("the key %s went as %s", own, s.keys[0])
		}
	}
}

func TestTransportHeedsTheServer(t *testing.T) {
	const (
		never   = time.Duration(-1)
		ownPace = 0 // the first pause, which is under 0.1 s
		after   = "Retry-After"
		should  = "Stripe-Should-Retry"
	)
	for name, test := range map[string]struct {
		first answer
		retry time.Duration
	}{
		"a fraction":                   {replying(503, after, "1.5"), 1500 * time.Millisecond},
		"a negative wait":              {replying(503, after, "-5"), ownPace},
		"a wait that is no number":     {replying(503, after, "NaN"), ownPace},
		"a clock that is ahead":        {replying(503, after, "Sat, 01 Jan 2000 01:00:07 GMT", "Date", "Sat, 01 Jan 2000 01:00:00 GMT"), 7 * time.Second},
		"a clock that is behind":       {replying(503, after, "Fri, 31 Dec 1999 23:00:07 GMT", "Date", "Fri, 31 Dec 1999 23:00:00 GMT"), 7 * time.Second},
		"a Date that is none":          {replying(503, after, "Sat, 01 Jan 2000 00:00:07 GMT", "Date", "today"), 7 * time.Second},
		"a wait whose body breaks off": {breakingOff(replying(503, after, "7")), 7 * time.Second},
		"another server's 409":         {replying(409, after, "2"), 2 * time.Second},
		"Stripe's 409":                 {replying(409, should, "true"), ownPace},
		"Stripe's 429":                 {replying(429, should, "true"), ownPace},
		"a success":                    {replying(200, should, "true"), never},
		"a replayed 409":               {replying(409, after, "2", "Idempotent-Replayed", "true"), never},
		"a lock's 409":                 {replying(409, after, "2", "Dedup-Refusal", "urn:dedup:duplicate"), never},
		"a handler that ran":           {replying(409, should, "true", "Dedup-Ran", "true"), never},
		"Stripe's no to a 503":         {replying(503, should, "false"), never},
		"Stripe's no to a 409":         {replying(409, should, "false", after, "2"), never},
		"a no whose body breaks off":   {breakingOff(replying(503, should, "false")), never},
		"a success that breaks off":    {breakingOff(replying(200, should, "false")), ownPace},
	} {
		s, _ := play(t, nil, test.first, replying(201))
		got := never
		if len(s.times) > 1 {
			got = s.times[1].Truncate(100 * time.Millisecond)
		}
		if got != test.retry {
			t.Errorf("after %s, the tries came at %v", name, s.times)
		}
	}
}

func TestAWrongContentLengthIsNotRetried(t *testing.T) {
	for length, tries := range map[int64]int{7: 1, 8: 2, 9: 1, -1: 2} {
		s, _ := play(t, func(r *http.Request) *http.Request { r.ContentLength = length; return r }, failing(io.ErrUnexpectedEOF), replying(201))
		if len(s.keys) != tries {
			t.Errorf("8 bytes with a ContentLength of %d got %d tries, want %d", length, len(s.keys), tries)
		}
	}
}

func TestARedirectKeepsTheKey(t *testing.T) {
	s := &script{answers: []answer{replying(307, "Location", "http://other.invalid/pay"), replying(201)}}
	client := &http.Client{Transport: deduphttp.Transport(s)}
	for range 2 {
		resp, err := client.Post("http://shop.invalid/pay", typeForm, strings.NewReader("item=tea"))
		must(t, err)
		must(t, resp.Body.Close())
	}
	if s.keys[1] != s.keys[0] || s.keys[2] == s.keys[0] {
		t.Errorf("a request, its redirect and the next have the keys %q", s.keys)
	}
}

func TestThePaceOfRetries(t *testing.T) {
	s, _ := play(t, nil, replying(503, "Retry-After", "7"), replying(503, "Retry-After", "Sat, 01 Jan 2000 00:00:30 GMT"), replying(201))
	if want := []time.Duration{0, 7 * time.Second, 30 * time.Second}; !slices.Equal(s.times, want) {
		t.Errorf("with Retry-After, the tries came at %v", s.times)
	}
	s, got := play(t, nil, inFlight)
	if last := s.times[len(s.times)-1]; got != "409 body" || last < 55*time.Second || last > time.Minute || len(s.times) > 35 {
		t.Errorf("it gave %q after tries at %v", got, s.times)
	}
	for want, end := range map[string]func(context.Context) (context.Context, context.CancelFunc){
		"409 body": func(ctx context.Context) (context.Context, context.CancelFunc) {
			return context.WithTimeout(ctx, time.Second)
		},
		"context canceled": context.WithCancel,
	} {
		s, got := play(t, func(r *http.Request) *http.Request {
			ctx, cancel := end(r.Context())
			time.AfterFunc(time.Second, cancel)
			return r.WithContext(ctx)
		}, inFlight)
		if got != want || s.times[len(s.times)-1] > time.Second {
			t.Errorf("it gave %q after tries at %v, want %q", got, s.times, want)
		}
	}
}

func TestAThousandCallsThroughCutConnections(t *testing.T) {
	for name, isHTTP2 := range map[string]bool{"HTTP/1.1": false, "HTTP/2 over TLS": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const calls = 1000
			var effects [calls]atomic.Int32
			receipt := func(call int) string { return strings.Repeat(fmt.Sprint(call, ";"), 1+call) }
			s := newSite(t)
			s.protect, s.work = deduphttp.Idempotency(s.g, user), func(w http.ResponseWriter, r *http.Request) {
				var call int
				_, _ = fmt.Fscan(r.Body, &call)
				effects[call].Add(1)
				time.Sleep(time.Duration(call%100/99) * 300 * time.Millisecond) // so that some retries find it running
				fmt.Fprint(w, receipt(call))
			}
			server := httptest.NewUnstartedServer(s)
			server.Config.ErrorLog = log.New(io.Discard, "", 0)
			if server.EnableHTTP2 = isHTTP2; isHTTP2 {
				server.StartTLS()
			} else {
				server.Start()
			}
			defer server.Close()
			proxy := testnet.NewProxy(t, server.Listener.Addr().String())
			cuts := proxy.CutAtRandom(rand.New(rand.NewPCG(1, 2)), 0.1)

			var callers sync.WaitGroup
			for first := range 50 {
				callers.Go(func() {
					// With a connection of its own, a caller is hit only by the cuts of its own calls.
					client := &http.Client{Transport: deduphttp.Transport(server.Client().Transport.(*http.Transport).Clone())}
					defer client.CloseIdleConnections()
					for call := first; call < calls; call += 50 {
						r, _ := http.NewRequest(http.MethodPost, strings.Replace(server.URL, server.Listener.Addr().String(), proxy.Addr, 1), strings.NewReader(fmt.Sprint(call)))
						r.Header.Set("User", "ann")
						resp, err := client.Do(r)
						if err != nil {
							t.Error(err)
						} else if got := strings.Replace(describe(resp), "replayed ", "", 1); got != "200 "+receipt(call) || effects[call].Load() != 1 {
							t.Errorf("call %d had %d effects, and got %.50q", call, effects[call].Load(), got)
						}
					}
				})
			}
			callers.Wait()
			if s.wantRuns(calls); cuts.Load() < 50 {
				t.Errorf("only %d connections were cut", cuts.Load())
			}
			t.Logf("RESULT: %d cuts", cuts.Load())
		})
	}
}
