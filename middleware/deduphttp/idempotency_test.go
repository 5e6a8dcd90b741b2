package deduphttp_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func withKeys(t *testing.T, test func(s *site), opts ...deduphttp.IdempotencyOption) {
	t.Helper()
	onSite(t, func(s *site) {
		s.protect = deduphttp.Idempotency(s.g, user, append(opts, s.logger)...)
		test(s)
	})
}

func TestReplaysWithinItsScope(t *testing.T) {
	withKeys(t, func(s *site) {
		s.want(keyed("k"), "200 run 1")
		s.want(keyed(`"k"`), "200 replayed run 1")
		s.want(post("/p%61y", "item=tea", "idempotency-key", "k"), "200 replayed run 1")
		s.want(post("/pay", "item=coffee", "Idempotency-Key", "k"), "422 mismatch")
		s.want(keyed("K"), "200 run 2")
		s.want(keyed("k", "User", "bob"), "200 run 3")
		s.want(post("/pay/1", "item=tea", "Idempotency-Key", "k"), "200 run 4")
		put := keyed("k")
		put.Method = http.MethodPut
		s.want(put, "200 run 5")
		time.Sleep(time.Hour)
		s.want(keyed("k"), "200 run 6")
	}, deduphttp.Retention(time.Hour))
}

func TestBadKeys(t *testing.T) {
	withKeys(t, func(s *site) {
		s.want(tea(), "400 missing-key: This request needs an Idempotency-Key header.")
		s.want(keyed(`"k`), "400 invalid-key")
		s.want(keyed(strings.Repeat("k", 256)), "400 invalid-key: The request was not processed: the idempotency key has 256 characters, and the limit is 255.")
		s.want(keyed(strings.Repeat("k", 255)), "200 run 1")
	})
}

func TestOptionalKeyFromAField(t *testing.T) {
	withKeys(t, func(s *site) {
		s.work = func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.FormValue("item"), s.runs.Load()) }
		s.want(keyed("ignored"), "200 tea1")
		s.want(keyed("ignored"), "200 tea2")
		s.want(post("/pay", "item=tea&id=7"), "200 tea3")
		s.want(post("/pay", "id=7&item=tea"), "200 replayed tea3")

		s.work = func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.ParseMultipartForm(0), r.Form["item"]) }
		r := upload("x", "item=tea", "id=8")
		must(s, r.ParseForm())
		s.want(r, "200 <nil> [tea]$")
	}, deduphttp.OptionalKey(), deduphttp.KeyFrom(func(r *http.Request) string { return r.FormValue("id") }))
}

func TestWhileTheFirstIsRunning(t *testing.T) {
	for retryAfter, opts := range map[string][]deduphttp.IdempotencyOption{"1": nil, "3": {deduphttp.RetryAfter(2100 * time.Millisecond), deduphttp.Wait(time.Second)}} {
		withKeys(t, func(s *site) {
			s.work = takes(time.Minute)
			defer s.inBackground(keyed("k"), "200 done")()
			s.wantHeader(s.want(keyed("k"), "409 in-flight"), "Retry-After", retryAfter)
			s.want(post("/pay", "item=coffee", "Idempotency-Key", "k"), "422 mismatch")
		}, opts...)
	}
	withKeys(t, func(s *site) {
		s.work = takes(time.Minute)
		defer s.inBackground(keyed("k"), "200 done")()
		s.want(keyed("k"), "200 replayed done")
	}, deduphttp.Wait(2*time.Minute))
}

func TestWhichStatusesAreKept(t *testing.T) {
	for code, kept := range map[int][2]bool{
		201: {true, true}, 204: {true, true}, 303: {true, true}, 400: {true, true}, 409: {true, true}, 499: {true, true},
		401: {}, 408: {}, 425: {}, 429: {}, 500: {false, true}, 503: {false, true},
	} {
		for i, opts := range [][]deduphttp.IdempotencyOption{nil, {deduphttp.KeepServerErrors()}} {
			withKeys(t, func(s *site) {
				s.work = status(code)
				s.want(keyed("k"), fmt.Sprint(code, " $"))
				if s.work = nil; kept[i] {
					s.want(keyed("k"), fmt.Sprint(code, " replayed $"))
				} else {
					s.want(keyed("k"), "200 run 2")
				}
			}, opts...)
		}
	}
}

func TestInnerRefusalIsNotKept(t *testing.T) {
	withKeys(t, func(s *site) {
		outer, inner := s.protect, deduphttp.Lock(s.g, user, "pay")
		s.protect = func(next http.Handler) http.Handler { return outer(inner(next)) }
		s.want(keyed("a"), "200 run 1")
		s.wantHeader(s.want(keyed("b"), "409 duplicate"), "Dedup-Refusal", "urn:dedup:duplicate")
		time.Sleep(2 * time.Second)
		s.want(keyed("b"), "200 run 2")
	})
}

// lateHeader adds a header as the response goes out, as compressing middleware does.
type lateHeader struct{ http.ResponseWriter }

func (w lateHeader) WriteHeader(code int) {
	w.Header().Add("Late", "outer")
	w.ResponseWriter.WriteHeader(code)
}

func TestReplayHasTheHandlersHeadersOnly(t *testing.T) {
	withKeys(t, func(s *site) {
		s.work = func(w http.ResponseWriter, _ *http.Request) {
			h := w.Header()
			h.Add("Vary", "Accept")
			h.Set("Cache-Control", "private")
			h.Del("Frame-Options")
			h["Link"], h["Odd"] = []string{"a", "b"}, []string{"\xff"}
			h["Set-Cookie"], h["set-cookie"] = []string{"session=1"}, []string{"session=2"}
			h["Connection"], h["Hop"], h["Keep-Alive"], h["Upgrade"] = []string{"close, hop"}, []string{"1"}, []string{"1"}, []string{"1"}
			w.WriteHeader(http.StatusCreated)
			h.Set("After", "too late")
		}
		var replay http.Header
		for _, id := range []string{"first", "second"} {
			w := httptest.NewRecorder()
			for _, name := range []string{"Request-Id", "Vary", "Cache-Control", "Frame-Options"} {
				w.Header().Set(name, id)
			}
			s.ServeHTTP(lateHeader{w}, keyed("k"))
			replay = w.Result().Header
		}
		want := http.Header{
			"Request-Id": {"second"}, "Vary": {"second", "Accept"}, "Cache-Control": {"private"}, "Frame-Options": nil, "Late": {"outer"},
			"Link": {"a", "b"}, "Odd": {"\xff"}, "Set-Cookie": {"session=1"}, "set-cookie": {"session=2"}, "Idempotent-Replayed": {"true"},
		}
		if !reflect.DeepEqual(replay, want) {
			s.Errorf("replayed %q,\nwant %q", replay, want)
		}
	})
}

func TestResponseTooLargeToKeep(t *testing.T) {
	for size, then := range map[int]string{dedup.MaxResult - 100: "200 replayed xxx", dedup.MaxResult: "410 no-response", 4 * dedup.MaxResult: "410 no-response"} {
		withKeys(t, func(s *site) {
			body := strings.Repeat("x", size)
			s.work = func(w http.ResponseWriter, _ *http.Request) {
				fmt.Fprint(w, body[:size/2])
				fmt.Fprint(w, body[size/2:])
			}
			s.want(keyed("k"), "200 "+body+"$")
			s.want(keyed("k"), then)
			s.wantRuns(1)
		})
	}
}
