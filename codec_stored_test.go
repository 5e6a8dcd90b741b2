package dedup_test

import (
	"context"
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
)

// readBack stores JSON unchecked, as another version of the program may have, and calls check
// with what Do, Peek and Step make of it.
func readBack[T any](t *testing.T, stored string, check func(reader string, value T, err error)) {
	g, ctx := memoryGuard(t), t.Context()
	var zero T
	must(t, errOf(dedup.Do(ctx, g, "k", returns([]byte(stored)))))
	again, err := dedup.Do(ctx, g, "k", returns(zero))
	if again.Ran {
		t.Error("the work ran again")
	}
	check("Do", again.Value, err)
	progress, err := dedup.Peek[T](ctx, g, "k")
	check("Peek", progress.Value, err)

	_, _ = g.Once(ctx, "steps", func(ctx context.Context) error {
		must(t, errOf(dedup.Step(ctx, "a", gives([]byte(stored), nil))))
		return errWork
	}, dedup.Resumable())
	must(t, errOf(g.Once(ctx, "steps", func(ctx context.Context) error {
		value, err := dedup.Step(ctx, "a", gives(zero, nil))
		check("Step", value, err)
		return nil
	}, dedup.Resumable())))
}

func isUnreadable[T any](stored, cause string) func(*testing.T) {
	return func(t *testing.T) {
		readBack(t, stored, func(reader string, value T, err error) {
			if !errors.Is(err, dedup.ErrNoResult) || !strings.Contains(err.Error(), cause) || !reflect.ValueOf(&value).Elem().IsZero() {
				t.Errorf("%s = %+v, %v; want an ErrNoResult with %q", reader, value, err, cause)
			}
		})
	}
}

func readsAs[T any](stored string, want T) func(*testing.T) {
	return func(t *testing.T) {
		readBack(t, stored, func(reader string, value T, err error) {
			if err != nil || !reflect.DeepEqual(value, want) {
				t.Errorf("%s = %+v, %v; want %+v", reader, value, err, want)
			}
		})
	}
}

type (
	// bill's field Cents was once called Amount.
	bill struct {
		ID    string
		Cents int
	}
	sparseBill struct {
		ID    string `json:"id,omitempty"`
		Cents int    `json:"cents,omitzero"`
	}
	// labeledBill writes a member that it does not read.
	labeledBill sparseBill
	// migratedBill reads the old name.
	migratedBill bill
)

func (b labeledBill) MarshalJSON() ([]byte, error) {
	return json.Marshal(struct {
		sparseBill
		Label string
	}{sparseBill(b), "bill"})
}

func (b *migratedBill) UnmarshalJSON(data []byte) error {
	var old struct{ Amount int }
	err := json.Unmarshal(data, &old)
	b.Cents = old.Amount
	return err
}

func TestARenamedFieldIsNoResult(t *testing.T) {
	const old = `{"ID":"a","Amount":500}`
	type quoted struct {
		Cents int `json:",omitempty,string"`
	}
	type cases struct{ Url, URL string } //nolint:revive // the names differ in case alone

	for name, test := range map[string]func(*testing.T){
		"at the top":              isUnreadable[bill](old, `result.Cents is not in the stored result, which has "Amount"`),
		"in a field":              isUnreadable[paid[*bill]](`{"Paid":true,"with":`+old+`}`, "result.With.Cents"),
		"in a list":               isUnreadable[[]bill](`[{"ID":"a","Amount":0},`+old+`]`, "result[1].Cents"),
		"in an array":             isUnreadable[[1]bill](`[`+old+`]`, "result[0].Cents"),
		"in a map":                isUnreadable[map[int]bill](`{"7":`+old+`}`, "result[key].Cents"),
		"in an embedded struct":   isUnreadable[struct{ bill }](old, "result.bill.Cents"),
		"in a recursive type":     isUnreadable[chain](`{"Next":{"Link":{"Link":null}}}`, "result.Next.Next"),
		"that may be omitted":     isUnreadable[sparseBill](old, "result.Cents"),
		"that is quoted":          isUnreadable[quoted](`{"Amount":"500"}`, "result.Cents"),
		"to another type":         isUnreadable[bill](`{"ID":"a","Amount":"5.00"}`, "result.Cents"),
		"into a struct":           isUnreadable[paid[bill]](`{"Paid":true,"Cents":500}`, "result.With"),
		"with the one around it":  isUnreadable[paid[bill]](`{"Paid":true,"Bill":{"Amount":500}}`, "result.With"),
		"that points to zero":     isUnreadable[paid[*int]](`{"Paid":true,"Tip":0}`, "result.With"),
		"that maps to zero":       isUnreadable[paid[map[string]int]](`{"Paid":true,"Tips":{"ann":0}}`, "result.With"),
		"to an unexported name":   isUnreadable[halfKept](`{"ID":"a","Cents":500}`, "result.cents"),
		"beside a name like it":   isUnreadable[cases](`{"URL":"a","Link":"b"}`, "result.Url"),
		"in a type that writes":   isUnreadable[labeledBill](`{"id":"a","Amount":500,"Label":"bill"}`, "result.Cents"),
		"JSON with more after it": isUnreadable[bill](`{"ID":"a","Cents":500}}`, "decoding"),
	} {
		t.Run(name, test)
	}
}

func TestOtherChangesToATypeStillReplay(t *testing.T) {
	type withAccount struct {
		*Account
		Cents int
	}
	for name, test := range map[string]func(*testing.T){
		"a field is added":                 readsAs(`{"ID":"a"}`, bill{ID: "a"}),
		"a field is dropped":               readsAs(`{"ID":"a","Cents":500,"Note":"n"}`, bill{"a", 500}),
		"dropped beside an omitted one":    readsAs(`{"id":"a","Note":"n"}`, sparseBill{ID: "a"}),
		"dropped beside a nil embedding":   readsAs(`{"Cents":500,"Tax":5}`, withAccount{Cents: 500}),
		"dropped beside an unexported one": readsAs(`{"ID":"a","Tax":5}`, halfKept{ID: "a"}),
		"dropped here, and added there":    readsAs(`{"Paid":true,"Tax":5,"With":{"ID":"a"}}`, paid[bill]{true, bill{ID: "a"}}),
		"only the case changes":            readsAs(`{"id":"a","CENTſ":500,"Tax":5}`, bill{"a", 500}),
		"a renamed field was zero":         readsAs(`{"ID":"a","Amount":0,"B":"","C":null,"D":[],"E":{"F":false}}`, bill{ID: "a"}),
		"a renamed time was zero":          readsAs(`{"Paid":true,"At":"0001-01-01T00:00:00Z"}`, paid[time.Time]{Paid: true}),
		"a type writes more than it reads": readsAs(`{"cents":500,"Label":"bill"}`, labeledBill{Cents: 500}),
		"a type reads the old name":        readsAs(`{"Paid":true,"Tax":5,"With":{"Amount":500}}`, paid[migratedBill]{true, migratedBill{Cents: 500}}),
		"an array is shorter":              readsAs(`[{"ID":"a","Cents":1,"Tax":5},{"Amount":2}]`, [1]bill{{"a", 1}}),
	} {
		t.Run(name, test)
	}
}

func TestAStoredNumberIsNotRounded(t *testing.T) {
	const rounds = "would not be the same in a float64"
	for name, test := range map[string]func(*testing.T){
		"an id":              isUnreadable[any](`9007199254740993`, "result "+rounds),
		"a negative one":     isUnreadable[map[string]any](`{"a\\":[1,-9007199254740993]}`, "result[key][1] "+rounds),
		"after a quote":      isUnreadable[[]any](`["\"",9007199254740993]`, "result[1] "+rounds),
		"in a field":         isUnreadable[paid[any]](`{"Paid":true,"With":{"id":9007199254740993}}`, "result.With[key] "+rounds),
		"a long decimal":     isUnreadable[any](`0.10000000000000000001`, rounds),
		"a tiny one":         isUnreadable[any](`1e-400`, rounds),
		"numbers that stay":  readsAs(`[9007199254740992,1152921504606846976,0.30000000000000004,1.50,1E+21]`, []any{float64(1 << 53), float64(1 << 60), 0.30000000000000004, 1.5, 1e21}),
		"a large float":      readsAs[any](`1152921504606847000`, float64(1<<60)),
		"digits in a string": readsAs[any](`"9007199254740993"`, "9007199254740993"),
		"a dropped id":       readsAs(`{"Paid":true,"With":1,"ID":9007199254740993}`, paid[any]{true, 1.0}),
	} {
		t.Run(name, test)
	}
}

func TestPeekGivesNoZerosForAStructThatKeptNothing(t *testing.T) {
	g := memoryGuard(t)
	must(t, errOf(dedup.Do(t.Context(), g, "k", returns([]byte(`{}`)))))
	if p, err := dedup.Peek[unkept](t.Context(), g, "k"); p.Status != dedup.StatusDone || !errors.Is(err, dedup.ErrNoResult) {
		t.Errorf("Peek = %+v, %v", p, err)
	}
}
