package deduphttp_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// A reportLog collects what ReportOnly says.
type reportLog struct {
	*site
	mu      sync.Mutex
	reports []deduphttp.Report
}

// reporting gives s a handler that reads its body, and then answers 201.
func reporting(s *site) *reportLog {
	s.work = afterReading(status(http.StatusCreated))
	return &reportLog{site: s}
}

func (l *reportLog) option() deduphttp.Option {
	return deduphttp.ReportOnly(func(_ context.Context, r deduphttp.Report) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.reports = append(l.reports, r)
	})
}

func (l *reportLog) idempotency(opts ...deduphttp.IdempotencyOption) *reportLog {
	l.protect = deduphttp.Idempotency(l.g, user, append(opts, l.logger, l.option())...)
	return l
}

// take returns the reports since the last call, once every check that can end has ended.
func (l *reportLog) take() []deduphttp.Report {
	time.Sleep(10 * time.Second)
	synctest.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	taken := l.reports
	l.reports = nil
	return taken
}

// wantWould takes the reports, in any order.
func (l *reportLog) wantWould(want ...string) {
	l.Helper()
	var got []string
	for _, r := range l.take() {
		got = append(got, r.Would)
	}
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		l.Errorf("the reports say %q, want %q", got, want)
	}
}

func afterReading(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		next(w, r)
	}
}

func formField(name string) func(*http.Request) string {
	return func(r *http.Request) string { return r.PostFormValue(name) }
}

// mixedRequest is request number n of a seeded mix. Its headers tell [actOut] what to do.
func mixedRequest(random *rand.Rand, n int) *http.Request {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	key := strconv.Itoa(n/5 + random.IntN(4))
	body := "id=" + key + "&item=" + pick("tea", "tea", "tea", "tea", "jam")
	user := pick("ann", "ann", "ann", "bob")
	switch random.IntN(40) {
	case 0:
		key, body = "", "item=tea"
	case 1:
		key = strings.Repeat("k", 300)
	case 2:
		user = ""
	case 3:
		body += "&note=" + strings.Repeat("x", 200)
	}
	r := post(pick("/pay", "/pay", "/pay", "/refund"), body, "User", user, "Idempotency-Key", key, "Number", strconv.Itoa(n),
		"Takes", pick("0ms", "0ms", "0ms", "1500us", "4500us", "20500us"),
		"Does", pick("201", "201", "201", "201", "201", "402", "429", "500", "discard", "panic", "nothing", "short"))
	r.Host = pick("a", "a", "a", "a", "a", "a", "a", "a", "a", "b")
	if random.IntN(10) == 0 {
		r.ContentLength = -1
	}
	return r
}

func actOut(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	takes, _ := time.ParseDuration(r.Header.Get("Takes"))
	time.Sleep(takes)
	switch does := r.Header.Get("Does"); does {
	case "discard":
		deduphttp.Discard(r)
	case "panic":
		panic(does)
	case "short":
		w.Header().Set("Content-Length", "9")
		fmt.Fprint(w, "less")
	case "nothing":
	default:
		code, _ := strconv.Atoi(does)
		w.WriteHeader(code)
	}
}

// playMix sends a request each millisecond, so that many overlap. It returns what the mode did with each.
func playMix(protect func(http.Handler) http.Handler, count int, seed uint64) []string {
	random := rand.New(rand.NewPCG(seed, 0))
	did := make([]string, count)
	handler := protect(http.HandlerFunc(actOut))
	var wg sync.WaitGroup
	for n := range count {
		r := mixedRequest(random, n)
		r = r.WithContext(context.WithValue(r.Context(), numberKey{}, n))
		wg.Go(func() {
			did[n] = "run"
			defer func() { _ = recover() }()
			w := httptest.NewRecorder()
			handler.ServeHTTP(w, r)
			if refusal := w.Header().Get("Dedup-Refusal"); refusal != "" {
				did[n] = strings.TrimPrefix(refusal, "urn:dedup:")
			} else if w.Header().Get("Idempotent-Replayed") != "" {
				did[n] = "replay"
			}
		})
		time.Sleep(time.Millisecond)
	}
	wg.Wait()
	return did
}

type numberKey struct{}

func TestReportOnlySaysWhatTheModeThenDoes(t *testing.T) {
	const count = 10_000
	small := deduphttp.MaxBody(100)
	type middleware = func(http.Handler) http.Handler
	for name, tc := range map[string]struct {
		mode  func(s *site, more deduphttp.Option) middleware
		shows []string // or the mix would prove little
	}{
		"Idempotency": {func(s *site, more deduphttp.Option) middleware {
			return deduphttp.Idempotency(s.g, user, small, more)
		}, []string{"run", "replay", "in-flight", "mismatch", "no-response", "missing-key", "invalid-key", "unknown-caller", "body-too-large"}},
		"OptionalKey": {func(s *site, more deduphttp.Option) middleware {
			return deduphttp.Idempotency(s.g, user, small, more, deduphttp.OptionalKey(), deduphttp.KeyFrom(formField("id")), deduphttp.KeepServerErrors())
		}, []string{"run", "replay", "in-flight", "mismatch", "body-too-large"}},
		"Lock": {func(s *site, more deduphttp.Option) middleware {
			return deduphttp.Lock(s.g, user, "pay", small, more, deduphttp.Fields("id"), deduphttp.Window(time.Hour))
		}, []string{"run", "duplicate", "missing-field"}},
		"Webhook": {func(s *site, more deduphttp.Option) middleware {
			return deduphttp.Webhook(s.g, "bank", formField("id"), small, more)
		}, []string{"run", "replay", "in-flight", "missing-key"}},
	} {
		t.Run(name, func(t *testing.T) {
			onSite(t, func(s *site) {
				would := make([][]string, count)
				s.store.delay = 1300 * time.Microsecond // so each check lags behind its request
				unprotected := playMix(tc.mode(s, deduphttp.ReportOnly(func(ctx context.Context, r deduphttp.Report) {
					n := ctx.Value(numberKey{}).(int)
					would[n] = append(would[n], r.Would)
				})), count, 1)
				time.Sleep(time.Minute)
				synctest.Wait()

				s.store.delay = 0
				did := playMix(tc.mode(s, s.logger), count, 1)
				wrong := 0
				for n := 0; n < count && wrong < 5; n++ {
					if unprotected[n] != "run" || !slices.Equal(would[n], did[n:n+1]) {
						s.Errorf("request %d got %s and the reports %q, and then %s from the mode", n, unprotected[n], would[n], did[n])
						wrong++
					}
				}
				for _, kind := range tc.shows {
					if !slices.Contains(did, kind) {
						s.Errorf("the mix has no %s", kind)
					}
				}
			})
		})
	}
}

func TestAReportDescribesItsRequest(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency()
		mux := http.NewServeMux()
		mux.Handle("/orders/{id}", s.work)
		outsideTheRouter := s.protect(mux)
		for _, method := range []string{http.MethodPut, http.MethodGet, http.MethodPut} {
			r := post("/orders/7?x=1", "item=tea", "Idempotency-Key", "k")
			r.Method = method
			outsideTheRouter.ServeHTTP(httptest.NewRecorder(), r)
			synctest.Wait()
		}
		// The stored key is part of the format.
		first := deduphttp.Report{Method: "PUT", Path: "/orders/7", Pattern: "/orders/{id}", StoredKey: "dedup:d:bLZnXGLeORHS3kdU7C6Ivg", Status: 201, Would: "run"}
		second := first
		second.Would = "replay"
		if got := l.take(); !slices.Equal(got, []deduphttp.Report{first, second}) {
			s.Errorf("the reports are %+v", got)
		}
	})
}

func TestReportOnlyStoresAStatusAndNothingElseOfTheResponse(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency()
		s.work = afterReading(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Set-Cookie", "session=secret")
			http.Error(w, "secret", http.StatusPaymentRequired)
		})
		s.send(keyed("k"))
		key := l.take()[0].StoredKey
		stored, err := s.store.Get(s.Context(), key)
		must(s, err)
		if !strings.HasSuffix(string(stored), "\x01\x92") || strings.Contains(string(stored), "secret") {
			s.Errorf("stored %q", stored)
		}

		// Every duplicate has run too, so a tool must not show this status as the request's outcome.
		progress, err := s.g.PeekStored(s.Context(), key)
		must(s, err)
		if status, ok := deduphttp.StatusOf(progress.Value); ok {
			s.Errorf("the record reads as a response with the status %d", status)
		}
	})
}

func TestNoRequestWaitsForTheStoreUnderReportOnly(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency()
		s.store.delay = time.Hour
		start := time.Now()
		for n := range 1200 {
			s.want(keyed(strconv.Itoa(n)), "201 $")
		}
		if waited := time.Since(start); waited > 0 {
			s.Errorf("the requests waited for %v", waited)
		}
		l.wantWould(append(slices.Repeat([]string{"unavailable"}, 1000), slices.Repeat([]string{"unchecked"}, 200)...)...)

		s.store.delay = 0
		s.send(keyed("later"))
		l.wantWould("run")
	})
}

func TestASlowReportDelaysNoRequest(t *testing.T) {
	onSite(t, func(s *site) {
		s.work = afterReading(status(http.StatusCreated))
		s.protect = deduphttp.Idempotency(s.g, user, deduphttp.ReportOnly(func(context.Context, deduphttp.Report) { time.Sleep(time.Second) }))
		start := time.Now()
		s.send(keyed("k"))
		s.send(post("/pay", "no key"))
		if waited := time.Since(start); waited > 0 {
			s.Errorf("the requests waited for %v", waited)
		}
		time.Sleep(time.Minute)
	})
}

func TestALockWithFailOpenWouldRunWhileTheStoreIsDown(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s)
		s.protect = deduphttp.Lock(s.g, user, "pay", deduphttp.FailOpen(), l.option())
		s.store.delay = time.Hour
		s.send(keyed("k"))
		l.wantWould("run")
	})
}

func TestAWatchedLockHoldsWhileItsHandlerRunsAndThenExpires(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s)
		s.protect = deduphttp.Lock(s.g, user, "pay", l.option())
		s.work = afterReading(takes(5 * time.Second))
		wait := s.inBackground(keyed("k"), "200 done")
		time.Sleep(4 * time.Second)
		s.send(keyed("k"))
		wait()
		l.wantWould("run", "duplicate")
		s.send(keyed("k"))
		l.wantWould("run")
	})
}

func TestADuplicateThatWouldWaitIsReportedAsAReplay(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency(deduphttp.Wait(5 * time.Second))
		s.work = actOut
		wait := s.inBackground(keyed("k", "Takes", "1s", "Does", "201"), "201")
		s.send(keyed("k", "Does", "201")) // which returns before the first
		wait()
		l.wantWould("run", "replay")
	})
}

func TestTheHandlerGetsItsWholeBodyUnderReportOnly(t *testing.T) {
	large := "id=7&note=" + strings.Repeat("x", 2<<20)
	for name, opts := range map[string][]deduphttp.IdempotencyOption{
		"a key in a header": nil,
		"a key in the body": {deduphttp.KeyFrom(formField("id"))},
		"an optional key":   {deduphttp.KeyFrom(formField("id")), deduphttp.OptionalKey()},
	} {
		for _, length := range []int64{int64(len(large)), -1} {
			t.Run(fmt.Sprint(name, " ", length), func(t *testing.T) {
				onSite(t, func(s *site) {
					l := reporting(s).idempotency(opts...)
					s.work = func(w http.ResponseWriter, r *http.Request) {
						body, err := io.ReadAll(r.Body)
						fmt.Fprint(w, string(body) == large, err)
					}
					r := post("/pay", large, "Idempotency-Key", "k")
					r.ContentLength = length
					s.want(r, "200 true <nil>$")
					l.wantWould("body-too-large")
				})
			})
		}
	}
}

func TestReportOnlyGoesByWhatTheHandlerReads(t *testing.T) {
	readTea := func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.ReadFull(r.Body, make([]byte, len("item=tea")))
	}
	broken := keyed("k")
	broken.Body = io.NopCloser(iotest.ErrReader(errors.New("reset")))
	parsed := keyed("k")
	must(t, parsed.ParseForm())
	taken := keyed("k")
	taken.Body = io.NopCloser(strings.NewReader(""))
	for name, tc := range map[string]struct {
		r    *http.Request
		work http.HandlerFunc
		want string
	}{
		"a body that is left unread":  {keyed("k"), status(200), "unchecked"},
		"a body that is read in part": {post("/pay", "item=teapot", "Idempotency-Key", "k"), readTea, "unchecked"},
		"all its bytes, but not EOF":  {keyed("k"), readTea, "run"},
		"no body":                     {post("/pay", "", "Idempotency-Key", "k"), status(200), "run"},
		"no key, and left unread":     {post("/pay", "item=tea"), status(200), "missing-key"},
		"a body that breaks off":      {broken, afterReading(status(200)), "unreadable-body"},
		"a form that is parsed":       {parsed, status(200), "run"},
		"a body that was taken":       {taken, afterReading(status(200)), "internal"},
	} {
		t.Run(name, func(t *testing.T) {
			onSite(t, func(s *site) {
				l := reporting(s).idempotency()
				s.work = tc.work
				s.want(tc.r, "200 $")
				l.wantWould(tc.want)
				if isLogged := strings.Contains(s.log.String(), "has read the body"); isLogged != (tc.want == "internal") {
					s.Errorf("the log has %q", s.log.String())
				}
			})
		})
	}
}

func TestReportOnlyTellsOfABodyThatTheModeWouldNotGet(t *testing.T) {
	takesBody := func(r *http.Request) string {
		body, _ := io.ReadAll(r.Body)
		return string(body)
	}
	putsBodyBack := func(r *http.Request) string {
		body := takesBody(r)
		r.Body = io.NopCloser(strings.NewReader(body))
		return body
	}
	asSent := func() *http.Request { return keyed("k") }
	taken := func() *http.Request {
		r := keyed("k")
		takesBody(r)
		return r
	}
	for name, tc := range map[string]struct {
		caller  deduphttp.Caller
		request func() *http.Request
		opts    []deduphttp.IdempotencyOption
		want    string
	}{
		"a Caller that takes the body":    {takesBody, asSent, nil, "internal"},
		"a Caller that puts it back":      {putsBodyBack, asSent, nil, "run"},
		"a Caller that parses the form":   {formField("item"), asSent, nil, "run"},
		"a Caller and a form too large":   {formField("item"), asSent, []deduphttp.IdempotencyOption{deduphttp.MaxBody(3)}, "body-too-large"},
		"an optional key in a taken body": {user, taken, []deduphttp.IdempotencyOption{deduphttp.OptionalKey(), deduphttp.KeyFrom(formField("item"))}, "internal"},
	} {
		t.Run(name, func(t *testing.T) {
			onSite(t, func(s *site) {
				l := reporting(s)
				s.protect = deduphttp.Idempotency(s.g, tc.caller, append(tc.opts, s.logger, l.option())...)
				s.want(tc.request(), "201 $")
				l.wantWould(tc.want)

				s.protect = deduphttp.Idempotency(s.g, tc.caller, append(tc.opts, s.logger)...)
				refusal := strings.TrimPrefix(s.send(tc.request()).Header.Get("Dedup-Refusal"), "urn:dedup:")
				if cmp.Or(refusal, "run") != tc.want {
					s.Errorf("the mode's refusal is %q", refusal)
				}
			})
		})
	}
}

func TestReportOnlyComparesTheRequestAsItArrived(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency(deduphttp.CompareHeaders("Account"))
		s.work = func(_ http.ResponseWriter, r *http.Request) {
			r.Header.Del("Account")
			_, _ = io.ReadAll(r.Body)
		}
		s.send(keyed("k", "Account", "1"))
		s.send(keyed("k", "Account", "2"))
		l.wantWould("run", "mismatch")
	})
}

func TestACheckWhoseDigestFailsHoldsUpNoOther(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency(deduphttp.CompareFields("item"))
		s.send(post("/pay", "cents=1", "Idempotency-Key", "k"))
		s.send(keyed("k"))
		l.wantWould("missing-field", "run")
	})
}

func TestReportOnlyChangesNothingForTheHandlerOrItsClient(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency()
		ctx, hangUp := context.WithCancel(s.Context())
		s.work = afterReading(func(w http.ResponseWriter, r *http.Request) {
			hangUp()
			http.Error(w, fmt.Sprint(r.Context().Err()), http.StatusInternalServerError)
		})
		resp := s.want(keyed("k").WithContext(ctx), "500 context canceled")
		s.wantHeader(resp, "Dedup-Ran", "")
		l.wantWould("run")
	})
}

func TestARetryOfAHandlerThatWasCutShortWouldGetA410(t *testing.T) {
	for name, work := range map[string]http.HandlerFunc{
		"by a deadline":           takes(time.Hour),
		"by a timeout inside":     http.TimeoutHandler(takes(time.Hour), time.Millisecond, "late").ServeHTTP,
		"by the size of its body": func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, dedup.MaxResult+1)) },
		"by a panic that is recovered inside": func(w http.ResponseWriter, _ *http.Request) {
			defer func() {
				_ = recover()
				w.WriteHeader(http.StatusInternalServerError)
			}()
			panic("bug")
		},
	} {
		t.Run(name, func(t *testing.T) {
			onSite(t, func(s *site) {
				l := reporting(s).idempotency()
				s.work = afterReading(work)
				for range 2 {
					ctx, cancel := context.WithTimeout(s.Context(), time.Second)
					s.send(keyed("k").WithContext(ctx))
					cancel()
				}
				l.wantWould("run", "no-response")
			})
		})
	}
}

func TestAPanicInAFunctionOfTheUserFailsNoRequestUnderReportOnly(t *testing.T) {
	bug := func(r *http.Request) string {
		_, _ = io.ReadAll(r.Body)
		panic("bug")
	}
	for name, tc := range map[string]struct {
		caller deduphttp.Caller
		option deduphttp.IdempotencyOption
		want   string
	}{
		"the Caller": {bug, deduphttp.AnyHost(), "internal"},
		"KeyFrom":    {user, deduphttp.KeyFrom(bug), "internal"},
		"Keep":       {user, deduphttp.Keep(func(int, http.Header) bool { panic("bug") }), "run"},
	} {
		t.Run(name, func(t *testing.T) {
			onSite(t, func(s *site) {
				l := reporting(s)
				s.protect = deduphttp.Idempotency(s.g, tc.caller, tc.option, s.logger, l.option())
				s.work = func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }
				s.want(keyed("k"), "200 item=tea$")
				l.wantWould(tc.want)
			})
		})
	}
	onSite(t, func(s *site) {
		s.protect = deduphttp.Idempotency(s.g, user, s.logger, deduphttp.ReportOnly(func(context.Context, deduphttp.Report) { panic("bug") }))
		s.want(keyed("k"), "200 run 1")
		synctest.Wait()
		if !strings.Contains(s.log.String(), "panic: bug") {
			s.Errorf("the log has %q", s.log.String())
		}
	})
}

func TestObserversHearOfNoCheck(t *testing.T) {
	onSite(t, func(s *site) {
		var events []string
		s.g = storetest.New(s.T, s.store, dedup.WithObserver(func(_ context.Context, e dedup.Event) { events = append(events, string(e.Op)) }))
		l := reporting(s)
		s.work = afterReading(func(w http.ResponseWriter, r *http.Request) {
			_, _ = s.g.Issue(r.Context(), "the handler's own call")
			w.WriteHeader(http.StatusBadGateway)
		})
		for _, s.protect = range []func(http.Handler) http.Handler{
			deduphttp.Idempotency(s.g, user, l.option()),
			deduphttp.Lock(s.g, user, "pay", l.option()),
			deduphttp.Webhook(s.g, "bank", formField("item"), l.option()),
		} {
			s.send(keyed("k"))
			l.wantWould("run")
		}
		if !slices.Equal(events, []string{"issue", "issue", "issue"}) {
			s.Errorf("the observer heard of %q", events)
		}
	})
}

// The second step of a roll-out enforces the keys that are sent, and reports those that are not.
func TestReportOnlyAroundARealMode(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency()
		watch, enforce := s.protect, deduphttp.Idempotency(s.g, user, deduphttp.OptionalKey())
		s.protect = func(next http.Handler) http.Handler { return watch(enforce(next)) }
		ctx, hangUp := context.WithCancel(s.Context())
		s.work = func(w http.ResponseWriter, r *http.Request) {
			hangUp()
			fmt.Fprint(w, r.Context().Err())
		}
		s.want(keyed("k").WithContext(ctx), "200 <nil>$") // the real mode still keeps a hang-up from its handler
		s.want(keyed("k"), "200 replayed")
		s.want(post("/pay", "item=tea"), "200 <nil>$")
		l.wantWould("run", "replay", "missing-key")

		s.work = func(_ http.ResponseWriter, r *http.Request) { deduphttp.Discard(r) }
		s.want(keyed("failed"), "200 $")
		s.want(keyed("failed"), "200 $")
		l.wantWould("run", "run")
	})
}

func TestARequestThatMeetsItsOwnKeyAgainIsReportedOnce(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s)
		outer, inner := l.idempotency().protect, l.idempotency().protect
		for key, between := range map[string]func(http.HandlerFunc) http.HandlerFunc{
			"unread": func(next http.HandlerFunc) http.HandlerFunc { return next },
			"read":   afterReading,
		} {
			s.protect = func(next http.Handler) http.Handler { return outer(between(inner(next).ServeHTTP)) }
			s.send(keyed(key))
			l.wantWould("run")
		}
	})
}

func TestReportOnlyPanicsWithWhatNeedsARealMode(t *testing.T) {
	onSite(t, func(s *site) {
		report := reporting(s).option()
		for name, setUp := range map[string]func(){
			"a Form":    func() { deduphttp.NewForm(s.g, user, "pay", report) },
			"Resumable": func() { deduphttp.Idempotency(s.g, user, deduphttp.Resumable(), report) },
			"is nil":    func() { deduphttp.ReportOnly(nil) },
		} {
			func() {
				defer func() {
					if message := fmt.Sprint(recover()); !strings.Contains(message, "ReportOnly") || !strings.Contains(message, name) {
						s.Errorf("%s: the panic is %s", name, message)
					}
				}()
				setUp()
			}()
		}
	})
}
