// Each copy has its caller's names for the sizes, in a loop too, and the function is gone.
// CHECK-NOT: func.func private
// CHECK-LABEL: @twice
// CHECK: torch.prim.Loop {{.*}} init(%arg0)
// CHECK: torch.aten.relu %arg0 {anychip.shape = "s0, 4"}
// CHECK: arg_attrs = [{}, {anychip.shape = "s0, 4"}]
// CHECK: torch.prim.Loop {{.*}} init(%arg1)
// CHECK: torch.aten.relu %arg1 {anychip.shape = "2*s1, 4"}
// CHECK-NOT: call
!t = !torch.vtensor<[?,4],f32>
func.func private @f(%x: !t {anychip.shape = "s1, 4"}) -> (!t, !t) {
  %true = torch.constant.bool true
  %3 = torch.constant.int 3
  %y = torch.prim.Loop %3, %true, init(%x) {
  ^bb0(%turn: !torch.int, %carried: !t):
    %r = torch.aten.relu %x {anychip.shape = "s1, 4"} : !t -> !t
    torch.prim.Loop.condition %true, iter(%r : !t)
  } {arg_attrs = [{}, {anychip.shape = "s1, 4"}]} : (!torch.int, !torch.bool, !t) -> !t
  return %y, %x : !t, !t
}
func.func @twice(%x: !t {anychip.shape = "s0, 4"}, %y: !t {anychip.shape = "2*s1, 4"}) -> (!t, !t, !t) {
  %a:2 = func.call @f(%x) : (!t) -> (!t, !t)
  %b:2 = func.call @f(%y) : (!t) -> (!t, !t)
  return %a#0, %b#0, %b#1 : !t, !t, !t
}

// -----
// CHECK-LABEL: @with_an_effect
// CHECK-NOT: call
// CHECK: torch.runtime.assert %arg0
// CHECK-NEXT: return
func.func private @check(%holds: !torch.bool) {
  torch.runtime.assert %holds, "it fails"
  return
}
func.func @with_an_effect(%holds: !torch.bool) {
  func.call @check(%holds) : (!torch.bool) -> ()
  return
}

// -----
// CHECK-LABEL: @without_a_body
// CHECK: call @elsewhere
!t = !torch.vtensor<[4],f32>
func.func private @elsewhere(!t) -> !t
func.func @without_a_body(%x: !t) -> !t {
  %y = func.call @elsewhere(%x) : (!t) -> !t
  return %y : !t
}
