package dedup_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/big"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/storetest"
)

type (
	price struct {
		big.Int
		Currency string
	}
	outcome struct {
		Paid bool
		Err  error
	}

	// Both have a field ID, so JSON writes neither of a struct that embeds the two.
	buyer  struct{ ID, Name string }
	seller struct{ ID, Shop string }
	deal   struct {
		buyer
		seller
	}

	unkept struct {
		id    string
		cents int64
	}
	halfKept struct {
		ID    string
		cents int64
	}
	// initialed works its unexported field out when it is read.
	initialed struct {
		Name    string
		initial byte
	}

	// These write themselves, and cannot read themselves.
	masked   string
	paidFlag bool
	sealed   struct{ cents int }
	fullName struct{ First, Last string }

	// lowered is the reverse.
	lowered string

	// day and cents have both methods. day keeps less than its time.Time holds.
	day   struct{ time.Time }
	cents struct{ n int }

	balance struct {
		Cents    int
		Currency string
	}
	chain struct{ Next *chain }
	// ring's method, which it gets from sealed, hides its cycle from JSON.
	ring struct {
		sealed
		Next *ring
	}

	// These cannot write the zero that they are read back as.
	failsIfZero  struct{ n int }
	panicsIfZero struct{ n *int }

	// These leave out or change something on purpose.
	login     struct{ Name, Password string }
	roles     map[string]bool
	countdown struct{ Until time.Time }

	shadowed struct {
		*Account
		Password *struct{} `json:",omitempty"`
		ID       int
	}
	Account struct{ ID, Name, Password string }
	renamed struct {
		Total int
		Net   int `json:"Total"`
	}
)

// roundedID is 24 more than the float64 that it becomes, which JSON writes with the same digits.
const roundedID = 1<<60 + 24

func (i *initialed) UnmarshalJSON(data []byte) error {
	var read struct{ Name string }
	err := json.Unmarshal(data, &read)
	*i = initialed{read.Name, read.Name[0]}
	return err
}

func (masked) MarshalText() ([]byte, error)   { return []byte("***"), nil }
func (paidFlag) MarshalText() ([]byte, error) { return []byte("paid"), nil }
func (s sealed) MarshalJSON() ([]byte, error) { return json.Marshal(map[string]int{"cents": s.cents}) }
func (n fullName) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]string{"first": n.First, "last": n.Last, "full": n.First + " " + n.Last})
}

func (l *lowered) UnmarshalText(text []byte) error {
	*l = lowered(strings.ToLower(string(text)))
	return nil
}

func (d day) MarshalJSON() ([]byte, error) { return json.Marshal(d.Format(time.DateOnly)) }
func (d *day) UnmarshalJSON(data []byte) (err error) {
	d.Time, err = time.Parse(`"`+time.DateOnly+`"`, string(data))
	return err
}

func (c cents) MarshalJSON() ([]byte, error) { return json.Marshal(c.n) }
func (c *cents) UnmarshalJSON(data []byte) error {
	if data[0] == '-' {
		return errors.New("cents are never negative")
	}
	return json.Unmarshal(data, &c.n)
}

func (f failsIfZero) MarshalJSON() ([]byte, error) {
	if f.n == 0 {
		return nil, errors.New("not set")
	}
	return []byte("{}"), nil
}

func (p panicsIfZero) MarshalJSON() ([]byte, error) { return json.Marshal(map[string]int{"n": *p.n}) }

func (l login) MarshalJSON() ([]byte, error) { return json.Marshal(map[string]string{"Name": l.Name}) }
func (r roles) MarshalJSON() ([]byte, error) { return json.Marshal(slices.Collect(maps.Keys(r))) }
func (c countdown) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]any{"Until": c.Until, "Left": time.Until(c.Until)})
}

func (b balance) IsZero() bool { return b.Cents == 0 }

func memoryGuard(t testing.TB, opts ...dedup.Option) *dedup.Guard {
	return storetest.New(t, memory.New(memory.Options{}), opts...)
}

// isLost expects that the first caller gets value and hears of cause, and that nobody else gets a result.
func isLost[T any](value T, cause string) func(*testing.T) {
	return func(t *testing.T) {
		g := memoryGuard(t)
		first, err := dedup.Do(t.Context(), g, "k", returns(value))
		if err != nil || !errors.Is(first.RecordErr, dedup.ErrNoResult) || !strings.Contains(first.RecordErr.Error(), cause) {
			t.Fatalf("Do has the error %v and the RecordErr %v; want an ErrNoResult with %q", err, first.RecordErr, cause)
		}
		if !reflect.DeepEqual(first.Value, value) {
			t.Errorf("the first caller got %v", first.Value)
		}
		if again, err := dedup.Do(t.Context(), g, "k", returns(value)); again.Ran || again.Replayed || !errors.Is(err, dedup.ErrNoResult) {
			t.Errorf("the duplicate got %+v, %v", again, err)
		}
		if p, err := dedup.Peek[T](t.Context(), g, "k"); p.Status != dedup.StatusDone || !errors.Is(err, dedup.ErrNoResult) {
			t.Errorf("Peek = %+v, %v", p, err)
		}
	}
}

// paid gives a struct that would keep nothing a field to keep, so that its value decides.
type paid[T any] struct {
	Paid bool
	With T
}

func inField[T any](value T) paid[T] { return paid[T]{With: value} }

func TestAResultThatWouldDifferIsNotReplayed(t *testing.T) {
	hundred, noon := big.NewInt(100), time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)
	oldNoon := time.Date(1930, 1, 2, 12, 0, 0, 0, time.FixedZone("Amsterdam", 19*60+32))
	type dated struct {
		time.Time
		Room string
	}
	type clash struct { // the two MarshalJSON methods cancel each other out
		time.Time
		big.Int
	}
	type unexportedClash struct {
		sealed
		failsIfZero
	}
	type nestedClash struct {
		clash
		big.Float
		big.Rat
	}
	type omitted struct {
		Balance balance `json:",omitzero"`
	}
	type stamped struct {
		time.Time
		room string
	}
	type optional struct {
		Paid bool
		tip  *int
	}
	cycle := &ring{}
	cycle.Next = cycle
	var deep *chain
	for range 10_001 {
		deep = &chain{deep}
	}

	for name, test := range map[string]func(*testing.T){
		"beside an embedded big.Int":      isLost(price{*hundred, "USD"}, "result.Currency"),
		"beside an embedded pointer":      isLost(money{hundred, "USD"}, "decoding"),
		"beside an embedded time":         isLost([]dated{{noon, ""}, {noon, "blue"}}, "result[1].Room"),
		"two embedded marshalers":         isLost(inField(clash{noon, *hundred}), "result.With.Time"),
		"two fields with one name":        isLost(deal{buyer: buyer{ID: "ann"}}, "result.buyer.ID"),
		"two unexported marshalers":       isLost(inField(unexportedClash{sealed{5}, failsIfZero{}}), "result.With.sealed"),
		"marshalers at two depths":        isLost(inField(nestedClash{clash: clash{Time: noon}}), "result.With.clash.Time"),
		"two times with one text":         isLost(map[time.Time]int{noon: 1, noon.In(time.FixedZone("Z", 0)): 1}, "has a key"),
		"a replay that fails to encode":   isLost(failsIfZero{1}, "result would not be the same"),
		"a replay that panics":            isLost(panicsIfZero{new(1)}, "panicked"),
		"beside a marshaler's null":       isLost(struct{ Price *money }{&money{Currency: "USD"}}, "result.Price.Currency"),
		"a tag with another's name":       isLost(map[int]*renamed{1: {2, 3}}, "result[key].Total"),
		"an unexported embedded *T":       isLost(struct{ *buyer }{&buyer{ID: "ann"}}, "unexported struct"),
		"an error field":                  isLost(outcome{Err: errWork}, "outcome.Err"),
		"an interface":                    isLost[fmt.Stringer](noon, "fmt.Stringer"),
		"text that cannot be read":        isLost(paidFlag(true), "paidFlag"),
		"state that is never read":        isLost(sealed{5}, "result would not be the same"),
		"a reader that changes it":        isLost(lowered("ABC"), "result would not be the same"),
		"a reader that refuses it":        isLost(cents{-1}, "never negative"),
		"a method JSON cannot reach":      isLost(map[string]big.Int{"a": *hundred}, "decoding"),
		"a field that claims to be 0":     isLost(omitted{balance{0, "USD"}}, "result.Balance.Currency"),
		"invalid UTF-8":                   isLost(buyer{Name: "caf\xe9"}, "result.Name is not valid UTF-8"),
		"invalid UTF-8 in a key":          isLost(map[string]int{"caf\xe9": 1}, "has a key"),
		"a key that is changed":           isLost(map[lowered]int{"A": 1}, "has a key"),
		"nesting too deep to decode":      isLost(deep, "max depth"),
		"a cycle behind a marshaler":      isLost(cycle, "is cyclic"),
		"an unexported field":             isLost(halfKept{"a", 5}, "result.cents is not exported"),
		"unexported, deep inside":         isLost(map[int][]*halfKept{1: {{}, {cents: 5}}}, "result[key][1].cents"),
		"unexported, in an embedded one":  isLost(struct{ halfKept }{halfKept{cents: 5}}, "result.halfKept.cents"),
		"unexported, in a field":          isLost(inField(unkept{cents: 5}), "result.With.cents"),
		"unexported, beside a time":       isLost(stamped{noon, "blue"}, "result.room"),
		"unexported, a pointer to zero":   isLost(optional{tip: new(0)}, "result.tip"),
		"unexported, and read wrongly":    isLost(initialed{"Ann", 'B'}, "result.initial"),
		"an offset with seconds":          isLost(inField([]time.Time{noon, oldNoon}), "result.With[1] has a zone"),
		"an offset with seconds, as key":  isLost(map[time.Time]int{oldNoon: 1}, "has a zone"),
		"an offset with seconds, checked": isLost([]dated{{Time: oldNoon}}, "has a zone"),
		"an offset with seconds, west":    isLost(noon.In(time.FixedZone("New York", -17762)), "result has a zone"),
		"an offset of only seconds":       isLost(noon.In(time.FixedZone("", -32)), "result has a zone"),
		"any: an offset with seconds":     isLost([]any{&oldNoon}, "result[0] has a zone"),
		"any: an unexported field":        isLost([]any{halfKept{cents: 5}}, "result[0].cents"),
		"any: unexported, beside a time":  isLost[any](stamped{noon, "blue"}, "result.room"),
		"any: an id that prints alike":    isLost([]any{int64(roundedID)}, "result[0] would not be the same"),
		"any: the same, unsigned":         isLost[any](uint64(roundedID), "result would not be the same"),
		"any: the same as a Number":       isLost[any](json.Number(fmt.Sprint(roundedID)), "result would not be the same"),
		"any: the same as a big.Int":      isLost[any](big.NewInt(roundedID), "result would not be the same"),
		"any: the largest uint64":         isLost[any](uint64(math.MaxUint64), "result would not be the same"),
		"any: an integer beyond 2^53":     isLost(map[string]any{"id": int64(1<<53 + 1)}, "result[key] would not be the same"),
		"any: a long decimal":             isLost[any](json.Number("0.10000000000000000001"), "result would not be the same"),
		"any: a big.Int beyond 2^53":      isLost([]any{big.NewInt(1<<53 + 1)}, "result[0] would not be the same"),
		"any: beside a marshaler":         isLost(map[string]any{"price": money{hundred, "USD"}}, "result[key].Currency"),
		"any: two embedded marshalers":    isLost[any](&clash{Time: noon}, "result.Time"),
		"any: two fields, one name":       isLost[any]([]deal{{seller: seller{ID: "bob"}}}, "result[0].seller.ID"),
		"any: a method out of reach":      isLost[any](*hundred, "big.Int"),
		"any: an error":                   isLost[any](outcome{Err: errWork}, "result.Err"),
		"any: invalid UTF-8":              isLost([]any{"caf\xe9"}, "result[0] is not valid UTF-8"),
	} {
		t.Run(name, test)
	}
}

// replaysAs expects that value is stored as encoding/json writes it, and replayed as want.
func replaysAs[T any](value, want T) func(*testing.T) {
	return func(t *testing.T) {
		g := memoryGuard(t)
		first, err := dedup.Do(t.Context(), g, "k", returns(value))
		must(t, errors.Join(err, first.RecordErr))
		if again, err := dedup.Do(t.Context(), g, "k", returns(value)); err != nil || !again.Replayed || !reflect.DeepEqual(again.Value, want) {
			t.Errorf("the duplicate got %#v, %v; want %#v", again.Value, err, want)
		}
		written, err := json.Marshal(&value)
		must(t, err)
		if stored, err := dedup.Do(t.Context(), g, "k", returns([]byte{})); string(stored.Value) != string(written) {
			t.Errorf("stored %s, %v; want %s", stored.Value, err, written)
		}
	}
}

func replays[T any](value T) func(*testing.T) { return replaysAs(value, value) }

// A nullValue is like protobuf's structpb.NewNullValue, which users would have to download if this file imported it.
type nullValue struct{ Kind any }

func (*nullValue) MarshalJSON() ([]byte, error) { return []byte("null"), nil }

func (*nullValue) UnmarshalJSON([]byte) error { return nil }

func TestResultsThatReplay(t *testing.T) {
	hundred, noon := big.NewInt(100), time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)
	// The field Extra has every result of these types checked.
	type private struct {
		Extra  any
		Err    error  `json:"-"`
		secret string `json:"-"`
	}
	type optional struct {
		Extra any
		List  []int          `json:",omitempty"`
		Map   map[string]int `json:",omitempty"`
		Flag  paidFlag       `json:",omitempty"`
		Items *[]int
		Raw   json.RawMessage
		Count json.Number
	}
	type quoted struct {
		ID   int64 `json:"id,string"`
		Note string
	}
	type object = map[string]any
	type raw struct {
		Raw json.RawMessage `json:",omitempty"`
	}
	type guarded struct {
		Cents int
		mu    *sync.Mutex
	}
	type due struct {
		At time.Time `json:",omitzero"`
	}
	hidden := shadowed{Account: &Account{"a7", "Ann", "secret"}, ID: 7}

	for name, test := range map[string]func(*testing.T){
		"an error field that is nil":        replays(outcome{Paid: true}),
		"lost fields that are empty":        replays([]deal{{buyer{Name: "Ann"}, seller{Shop: "Bob's"}}}),
		"an embedded marshaler alone":       replays(struct{ Amount price }{price{Int: *hundred}}),
		"types with both methods":           replays(map[netip.Addr]*big.Int{netip.IPv6Loopback(): hundred, {}: nil}),
		"unexported state, both methods":    replays(cents{5}),
		"a type that keeps less":            replaysAs(day{noon}, day{noon.Truncate(24 * time.Hour)}),
		"a method that adds a member":       replays(fullName{"Ann", "Lee"}),
		"a time in a key, and its zone":     replaysAs(map[time.Time]any{noon.In(time.FixedZone("Z", 0)): nil}, map[time.Time]any{noon: nil}),
		"a struct of the sql package":       replays(sql.Null[any]{V: "a", Valid: true}),
		"U+FFFD itself, and its escape":     replays([]string{"\ufffd", `\ufffd`}),
		"fields left out on purpose":        replaysAs(private{"a", errWork, "caf\xe9"}, private{Extra: "a"}),
		"empty for nil, and the reverse":    replaysAs(optional{List: []int{}, Map: map[string]int{}, Items: new([]int)}, optional{Raw: []byte("null"), Count: "0"}),
		"JSON that is compacted":            replaysAs(json.RawMessage(`{ "a": 1e999 }`), json.RawMessage(`{"a":1e999}`)),
		"a marshaler that masks":            replaysAs(masked("secret"), "***"),
		"a marshaler that leaves out":       replaysAs(struct{ login }{login{"Ann", "secret"}}, struct{ login }{login{Name: "Ann"}}),
		"shadowed fields":                   replaysAs(hidden, shadowed{Account: &Account{Name: "Ann"}, ID: 7}),
		"an empty RawMessage":               replaysAs(raw{json.RawMessage{}}, raw{}),
		"a pointer that is written as null": replaysAs([]*nullValue{{Kind: &struct{}{}}}, []*nullValue{nil}),
		"any: shadowed fields":              replaysAs[any](hidden, object{"ID": 7.0, "Name": "Ann"}),
		"any: a tag that wins a name":       replaysAs[any](renamed{Net: 3}, object{"Total": 3.0}),
		"any: an escaped U+FFFD":            replaysAs[any](json.RawMessage(`"\ufffd"`), "\ufffd"),
		"unexported fields that are empty":  replays(halfKept{ID: "a"}),
		"an unexported field that is read":  replays(initialed{"Ann", 'A'}),
		"a mutex":                           replaysAs(guarded{5, new(sync.Mutex)}, guarded{Cents: 5}),
		"an omitted time in any zone":       replaysAs(due{time.Time{}.In(time.FixedZone("", 32))}, due{}),
		"no fields":                         replays(struct{}{}),
		"no fields with room for a value":   replays(&struct{ _ [0]func() }{}),
		"a set":                             replays(map[string]struct{}{"a": {}}),
		"a large id beside an any": replays(struct {
			ID    int64
			Extra any
		}{1<<53 + 1, "9007199254740993"}),
		"any: large numbers that stay":   replaysAs([]any{int64(1 << 60), float64(1 << 60), int64(math.MinInt64)}, []any{float64(1 << 60), float64(1 << 60), float64(math.MinInt64)}),
		"any: a large id as a map's key": replaysAs[any](map[int64]bool{1<<53 + 1: true}, object{"9007199254740993": true}),
		"any: nil":                       replays[any](nil),
		"any: numbers": replaysAs(
			[]any{1, int64(1 << 53), uint64(1e18), float32(0.1), 1e300, json.Number("1.50"), hundred},
			[]any{1.0, float64(1 << 53), 1e18, 0.1, 1e300, 1.5, 100.0}),
		"any: other types": replaysAs(
			object{"at": noon, "raw": []byte{0xff}, "list": []string{"a"}, "flag": paidFlag(true), "none": (*buyer)(nil)},
			object{"at": "2026-01-02T12:00:00Z", "raw": "/w==", "list": []any{"a"}, "flag": "paid", "none": nil}),
		"any: structs": replaysAs(
			[]any{quoted{1<<53 + 1, "n"}, private{secret: "s"}, sealed{5}, money{Int: hundred}, deal{}},
			[]any{object{"id": "9007199254740993", "Note": "n"}, object{"Extra": nil}, object{"cents": 5.0}, 100.0, object{"Name": "", "Shop": ""}}),
	} {
		t.Run(name, test)
	}
}

func TestMarshalerThatVariesIsNoLoss(t *testing.T) {
	g := memoryGuard(t)
	// A map of two has the same order most of the time, which makes it the hardest to find out.
	for i := range 200 {
		first, err := dedup.Do(t.Context(), g, fmt.Sprint(i), returns[any](roles{"a": true, "b": true}))
		must(t, errors.Join(err, first.RecordErr))
	}
	first, err := dedup.Do(t.Context(), g, "k", returns(countdown{time.Now().Add(time.Hour)}))
	must(t, errors.Join(err, first.RecordErr))
}

// An earlier release stored results that cannot be decoded.
func TestPanicInDecodingIsNoResult(t *testing.T) {
	g := memoryGuard(t)
	must(t, errOf(dedup.Do(t.Context(), g, "k", returns(100))))
	if _, err := dedup.Do(t.Context(), g, "k", returns(money{})); !errors.Is(err, dedup.ErrNoResult) {
		t.Errorf("Do = %v", err)
	}
}

func TestReplayIsEqualOrNoResult(t *testing.T) {
	type order struct {
		Notes  map[string]string
		Deals  []deal
		Price  *price
		Secret masked `json:",omitempty"`
		Err    error
	}
	text := rapid.SampledFrom([]string{"", "", "", "", "a", "\ufffd", `\ufffd`, "<\xff"})
	g, calls := memoryGuard(t), 0
	rapid.Check(t, func(t *rapid.T) {
		o := order{
			Notes:  rapid.MapOfN(text, text, 0, 2).Draw(t, "notes"),
			Deals:  []deal{{buyer{text.Draw(t, "id"), text.Draw(t, "name")}, seller{Shop: text.Draw(t, "shop")}}},
			Price:  &price{*big.NewInt(rapid.Int64Min(1).Draw(t, "amount")), text.Draw(t, "currency")},
			Secret: rapid.SampledFrom([]masked{"", "***"}).Draw(t, "secret"),
			Err:    rapid.SampledFrom([]error{nil, nil, nil, errWork}).Draw(t, "err"),
		}
		var decoded order
		data, err := json.Marshal(o)
		survives := err == nil && json.Unmarshal(data, &decoded) == nil && reflect.DeepEqual(decoded, o)

		calls++
		first, _ := dedup.Do(t.Context(), g, fmt.Sprint(calls), returns(o))
		again, err := dedup.Do(t.Context(), g, fmt.Sprint(calls), returns(o))
		if (first.RecordErr == nil) != survives || errors.Is(err, dedup.ErrNoResult) == survives || (survives && !reflect.DeepEqual(again.Value, o)) {
			t.Fatalf("%+v has the RecordErr %v, and replays as %+v, %v", o, first.RecordErr, again.Value, err)
		}
	})
}

func TestAnyReplaysAsTheSameJSONOrFirstCallerIsTold(t *testing.T) {
	g, calls := memoryGuard(t), 0
	rapid.Check(t, func(t *rapid.T) {
		number, text := rapid.Int64().Draw(t, "number"), string(rapid.SliceOfN(rapid.Byte(), 0, 2).Draw(t, "text"))
		value := map[string]any{"list": []any{number, map[string]string{text: "a"}}}
		survives := utf8.ValidString(text) && big.NewFloat(float64(number)).Cmp(new(big.Float).SetInt64(number)) == 0
		calls++
		if first, _ := dedup.Do(t.Context(), g, fmt.Sprint(calls), returns(value)); (first.RecordErr == nil) != survives {
			t.Fatalf("%#v has the RecordErr %v", value, first.RecordErr)
		}
	})
}

// isRefused expects that neither Do nor Step runs work whose result has the type T.
func isRefused[T any](t *testing.T) {
	g, ctx := memoryGuard(t), t.Context()
	var value T
	if r, err := dedup.Do(ctx, g, "k", returns(value)); r.Ran || !errors.Is(err, dedup.ErrInvalid) {
		t.Errorf("Do = %+v, %v", r, err)
	}
	ran, err := g.Once(ctx, "k", func(ctx context.Context) error {
		return errOf(dedup.Step(ctx, "a", func(context.Context, dedup.StepInfo) (T, error) {
			t.Error("the step ran")
			return value, nil
		}))
	}, dedup.Resumable())
	if !ran || !errors.Is(err, dedup.ErrInvalid) {
		t.Errorf("Once = %v, %v", ran, err)
	}
}

func TestAStructThatWouldKeepNothingIsRefused(t *testing.T) {
	type id struct{ ID string }
	type otherID struct{ ID string }
	for name, test := range map[string]func(*testing.T){
		"unexported fields": isRefused[unkept],
		"behind a pointer":  isRefused[*unkept],
		"as elements":       isRefused[map[string][]*unkept],
		"embedded":          isRefused[struct{ unkept }],
		"fields that clash": isRefused[struct {
			id
			otherID
		}],
		"fields that are tagged": isRefused[struct {
			ID string `json:"-"`
		}],
	} {
		t.Run(name, test)
	}
}

func TestAStepWithAnUnexportedValueIsNotReplayed(t *testing.T) {
	g := memoryGuard(t)
	for _, want := range []error{nil, dedup.ErrNoResult} {
		_, _ = g.Once(t.Context(), "k", func(ctx context.Context) error {
			if got, err := dedup.Step(ctx, "a", gives(halfKept{"a", 5}, nil)); !errors.Is(err, want) {
				t.Errorf("Step = %+v, %v; want the error %v", got, err, want)
			}
			return errWork
		}, dedup.Resumable())
	}
}

// uncheckedJSON writes what the default codec does. Only the default is checked.
type uncheckedJSON struct{}

func (uncheckedJSON) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (uncheckedJSON) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

func TestOwnCodecIsTrusted(t *testing.T) {
	g := memoryGuard(t, dedup.WithCodec(uncheckedJSON{}))
	first, err := dedup.Do(t.Context(), g, "k", returns("caf\xe9"))
	must(t, errors.Join(err, first.RecordErr))
	for range 2 {
		r, err := dedup.Do(t.Context(), g, "unkept", returns(unkept{"a", 5}))
		must(t, errors.Join(err, r.RecordErr))
	}
}
