// CHECK-LABEL: @activation_then_residual
// CHECK: %[[Y:.*]] = torch.operator "anychip.linear"(%arg0, %arg1, %none{{.*}}, %arg0) {activation = "gelu_tanh"}
// CHECK-NEXT: return %[[Y]]
!t = !torch.vtensor<[3,3],f32>
func.func @activation_then_residual(%x: !t, %w: !t) -> !t {
  %none = torch.constant.none
  %1 = torch.constant.int 1
  %tanh = torch.constant.str "tanh"
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %g = torch.aten.gelu %y, %tanh : !t, !torch.str -> !t
  %r = torch.aten.add.Tensor %x, %g, %1 : !t, !t, !torch.int -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: @residual_then_activation
// CHECK: torch.aten.relu
!t = !torch.vtensor<[3,3],f32>
func.func @residual_then_activation(%x: !t, %w: !t) -> !t {
  %none = torch.constant.none
  %y = torch.operator "anychip.linear"(%x, %w, %none, %x) : (!t, !t, !torch.none, !t) -> !t
  %r = torch.aten.relu %y : !t -> !t
  return %r : !t
}

// -----
// A layer does not move into the loop that reads it. The one that is inside takes its activation.
// CHECK-LABEL: @around_a_loop
// CHECK: %[[Y:.*]] = torch.operator "anychip.linear"(%arg0, %arg1, %none, %none) :
// CHECK: torch.prim.Loop
// CHECK: torch.aten.relu %[[Y]]
// CHECK: torch.operator "anychip.linear"{{.*}} {activation = "tanh"}
// CHECK-NEXT: torch.prim.Loop.condition
!t = !torch.vtensor<[3,3],f32>
func.func @around_a_loop(%x: !t, %w: !t, %turns: !torch.int) -> !t {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %last = torch.prim.Loop %turns, %true, init(%x) {
  ^bb0(%turn: !torch.int, %carried: !t):
    %r = torch.aten.relu %y : !t -> !t
    %z = torch.operator "anychip.linear"(%carried, %r, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
    %next = torch.aten.tanh %z : !t -> !t
    torch.prim.Loop.condition %true, iter(%next : !t)
  } : (!torch.int, !torch.bool, !t) -> !t
  return %last : !t
}
